// Loads a checkpoint through Vulkan, multiplies a vector by each of its matrices in a compute
// shader, and compares the results with the CPU's.
//
//   vulkan_example model.pt
#include <tensorlift/tensorlift.h>
#include <tensorlift/vulkan.h>

#include <array>
#include <cmath>
#include <cstring>
#include <iostream>
#include <span>
#include <vector>

#include "multiplier.h"

namespace tl = tensorlift;

namespace {

tl::Buffer upload(tl::Device& device, std::span<const std::byte> bytes) {
  tl::Buffer buffer = device.allocate(bytes.size());
  const auto staging = device.staging(bytes.size());
  std::memcpy(staging->bytes().data(), bytes.data(), bytes.size());
  device.submit(*staging, tl::Direction::to_device,
                std::array{tl::Copy{&buffer, 0, 0, bytes.size()}});
  device.wait(*staging);
  return buffer;
}

// Returns how many rows of the product match.
std::uint32_t compare(Multiplier& multiplier, const tl::Tensor& on_gpu, const tl::Tensor& on_cpu) {
  const tl::TensorInfo& info = on_gpu.info;
  const auto narrow = [](auto value) { return static_cast<std::uint32_t>(value); };
  const Matrix matrix{narrow(info.shape[0]), narrow(info.shape[1]), narrow(info.offset),
                      narrow(info.strides[0]), narrow(info.strides[1])};
  std::vector<float> x(matrix.columns);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = std::cos(static_cast<float>(i));
  std::vector<float> y(matrix.rows);

  tl::Device& device = *on_gpu.device;
  const tl::Buffer product = device.allocate(y.size() * sizeof(float));
  multiplier.run(matrix, {on_gpu.buffer, upload(device, std::as_bytes(std::span(x))), product});
  tl::read_back(device, product, 0, std::as_writable_bytes(std::span(y)));

  const float* w = reinterpret_cast<const float*>(on_cpu.buffer.handle) + matrix.offset;
  std::uint32_t matches = 0;
  for (std::size_t row = 0; row < y.size(); ++row) {
    double sum = 0;
    double magnitude = 0;
    for (std::size_t column = 0; column < x.size(); ++column) {
      const double term =
          w[(row * matrix.row_stride) + (column * matrix.column_stride)] * x[column];
      sum += term;
      magnitude += std::abs(term);
    }
    if (std::abs(y[row] - sum) <= 1e-5 * magnitude) ++matches;
  }
  return matches;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: vulkan_example FILE\n";
    return 2;
  }
  const auto checkpoint = tl::Checkpoint::open(argv[1]);
  const auto on_gpu = checkpoint.load({.map_location = "vulkan", .dtype = tl::DType::float32});
  const auto on_cpu = checkpoint.load({.map_location = "cpu", .dtype = tl::DType::float32});
  // While the weights live, the name opens the VkDevice that holds them.
  Multiplier multiplier(tl::vulkan_handles(*tl::open_device("vulkan")),
                        std::filesystem::path(argv[0]).replace_filename("multiply.spv"));

  bool all_match = true;
  for (const tl::Tensor& tensor : on_gpu.tensors) {
    const tl::TensorInfo& info = tensor.info;
    const bool is_matrix = info.shape.size() == 2 && info.dtype == tl::DType::float32;
    if (!is_matrix || !tensor.device || info.size_bytes == 0) continue;
    const std::uint32_t matches = compare(multiplier, tensor, on_cpu.at(info.name));
    std::cout << info.name << ": " << matches << " of " << info.shape[0] << " rows match\n";
    all_match &= matches == info.shape[0];
  }
  tl::empty_cache();  // Or the slots that it keeps would hold the VkDevice open.
  return all_match ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
