// run_module MODEL.pt MAP_LOCATION: loads a TorchScript module that maps one tensor to another,
// gives it the row of numbers on standard input, and prints the result.
#include <ATen/ops/tensor.h>

#include <iomanip>
#include <iostream>
#include <iterator>
#include <vector>

#include "load_module.h"

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: run_module MODEL.pt MAP_LOCATION < NUMBERS\n";
    return 2;
  }
  auto module = load_module(argv[1], argv[2]);

  const auto parameters = module.parameters();
  const auto device = parameters.size() > 0 ? (*parameters.begin()).device() : at::kCPU;
  const std::vector<float> row(std::istream_iterator<float>(std::cin), {});
  const auto output = module.forward({at::tensor(row).unsqueeze(0).to(device)}).toTensor();
  for (const auto& value : output.flatten().unbind()) {
    std::cout << std::setprecision(9) << value.item<float>() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
