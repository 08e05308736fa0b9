// Loads a checkpoint onto a device as float32, and prints the first value of each tensor.
//
//   load_example model.pt cuda:0
#include <tensorlift/tensorlift.h>

#include <iostream>
#include <span>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: load_example FILE DEVICE\n";
    return 2;
  }
  const auto checkpoint = tensorlift::Checkpoint::open(argv[1]);
  const auto weights =
      checkpoint.load({.map_location = argv[2], .dtype = tensorlift::DType::float32});

  for (const tensorlift::Tensor& tensor : weights.tensors) {
    const tensorlift::TensorInfo& info = tensor.info;
    if (!tensor.device || info.dtype != tensorlift::DType::float32 || info.size_bytes == 0)
      continue;
    // tensor.buffer.handle is the address of the storage, on the CPU and on CUDA.
    float first = 0;
    tensorlift::read_back(*tensor.device, tensor.buffer, info.offset * sizeof first,
                          std::as_writable_bytes(std::span(&first, 1)));
    std::cout << info.name << " on " << tensor.device->caps().name << " starts with " << first
              << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
