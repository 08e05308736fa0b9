// The CUDA runtime's functions for errors and devices. Preloaded, they replace libcudart's.
#include <cstring>
#include <utility>

#include "driver/runtime.h"

namespace substitute {
namespace {

constexpr int kDriverVersion = 13020;

// The start of cudaDeviceProp, as far as CUDA 12 and 13 agree.
struct Properties {
  std::array<char, 256> name{};
  std::array<char, 32> identifiers{};
  std::size_t memory_bytes = 0;
  std::size_t shared_bytes_per_block = std::size_t{48} << 10;
  int registers_per_block = 1 << 16;
  int warp_size = 32;
  std::size_t pitch_bytes = 0;
  int threads_per_block = 1024;
  std::array<int, 3> block_shape{1024, 1024, 64};
  std::array<int, 3> grid_shape{1 << 30, 1 << 15, 1 << 15};
  std::size_t constant_bytes = 0;
  int major = 8;
  int minor = 0;
};

static_assert(offsetof(Properties, memory_bytes) == 288 && offsetof(Properties, major) == 360);

constexpr std::size_t kPropertiesBytes12 = 1032;
constexpr std::size_t kPropertiesBytes13 = 1008;

bool exists(int device) {
  return device >= 0 && device < kGpus;
}

Result describe(void* properties, std::size_t size_bytes, int device) {
  if (!exists(device)) return kInvalidDevice;
  Properties known{.memory_bytes = machine().settings.memory_bytes};
  std::snprintf(known.name.data(), known.name.size(), "Substitute GPU %d", device);
  std::memset(properties, 0, size_bytes);
  std::memcpy(properties, &known, sizeof known);
  return kSuccess;
}

}  // namespace

Result& last_error() {
  thread_local Result error = kSuccess;
  return error;
}

std::size_t current_device() {
  return has_current_context() ? current_context() - kFirstContext : 0;
}

void set_device(std::size_t gpu) {
  static std::array<bool, kGpus> retained{};
  if (!std::exchange(retained.at(gpu), true)) ++machine().gpus.at(gpu).retains;
  create_context(gpu);
  if (has_current_context()) pop_context();
  push_context(kFirstContext + gpu);
}

extern "C" {

Result cudaGetLastError() {
  return std::exchange(last_error(), kSuccess);
}

Result cudaPeekAtLastError() {
  return last_error();
}

Result cudaDriverGetVersion(int* version) {
  *version = kDriverVersion;
  return kSuccess;
}

Result cudaGetDeviceCount(int* count) {
  return runtime_call(__func__, [&](Machine& state) {
    *count = state.shows_one_gpu ? 1 : kGpus;
    return kSuccess;
  });
}

Result cudaGetDevice(int* device) {
  return runtime_call(__func__, [&](Machine&) {
    *device = static_cast<int>(current_device());
    return kSuccess;
  });
}

Result cudaSetDevice(int device) {
  return runtime_call(__func__, [&](Machine&) {
    if (!exists(device)) return kInvalidDevice;
    set_device(checked_gpu(device));
    return kSuccess;
  });
}

Result cudaGetDeviceProperties(void* properties, int device) {
  return runtime_call(__func__,
                      [&](Machine&) { return describe(properties, kPropertiesBytes13, device); });
}

Result cudaGetDeviceProperties_v2(void* properties, int device) {
  return runtime_call(__func__,
                      [&](Machine&) { return describe(properties, kPropertiesBytes12, device); });
}

Result cudaDeviceGetAttribute(int* value, int /*attribute*/, int device) {
  return runtime_call(__func__, [&](Machine&) {
    *value = 1;
    return exists(device) ? kSuccess : kInvalidDevice;
  });
}

Result cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return runtime_call(__func__, [&](Machine&) {
    *can = 0;
    return exists(device) && exists(peer) ? kSuccess : kInvalidDevice;
  });
}

}  // extern "C"
}  // namespace substitute
