// torch::jit::load, with the tensors placed by tensorlift.
//
// libtorch reads only the archive's code and its two pickles, over storages that have no memory.
// Each tensor is then pointed at the buffer that tensorlift filled. The devices that tracing wrote
// into the code go through the same `map_location` as the tensors.
//
// Limits:
// - The targets are the CPU and CUDA. CUDA needs libtorch's CUDA libraries, and is untested.
// - Only dense tensors. A class with __setstate__, as in a quantized model, is refused, because
//   that method would run before its tensors have data.
// - Storages cannot grow, and views of one buffer share their memory but not their c10::Storage.
// - It uses libtorch's exported but unstable deserializer, and needs a libtorch with the C++11 ABI,
//   which torch 2.4.1's wheels lack.
// - TorchScript is code, and libtorch parses it: load only archives that you trust.
#pragma once

#include <tensorlift/map_location.h>
#include <torch/csrc/jit/api/module.h>

#include <string>

torch::jit::Module load_module(const std::string& path,
                               const tensorlift::MapLocation& map_location);
