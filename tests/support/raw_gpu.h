// The program around the library, using the substitute driver for work of its own.
#pragma once

#include <cstring>
#include <string>

#include "driver/control.h"
#include "tensorlift/device.h"

namespace tensorlift::test {

// What the driver holds that the library's pool does not account for.
inline std::string held_beyond_pool() {
  empty_cache();
  return substitute::held();
}

// Makes a GPU's context current, and owns a stream, a buffer and pinned memory there. The driver
// itself reports any of these calls that goes wrong.
struct RawGpu {
  RawGpu(int gpu, const std::string& pinned_bytes) : index(gpu), size_bytes(pinned_bytes.size()) {
    substitute::cuDevicePrimaryCtxRetain(&context, index);
    substitute::cuCtxPushCurrent_v2(context);
    substitute::cuStreamCreate(&stream, substitute::kStreamNonBlocking);
    substitute::cuMemAlloc_v2(&address, size_bytes);
    substitute::cuMemHostAlloc(&pinned, size_bytes, 0);
    std::memcpy(pinned, pinned_bytes.data(), size_bytes);
  }

  RawGpu(const RawGpu&) = delete;
  RawGpu& operator=(const RawGpu&) = delete;

  ~RawGpu() {
    substitute::cuMemFreeHost(pinned);
    substitute::cuMemFree_v2(address);
    substitute::cuStreamDestroy_v2(stream);
    substitute::cuCtxPopCurrent_v2(nullptr);
    substitute::cuDevicePrimaryCtxRelease_v2(index);
  }

  // Queues a copy of the pinned memory to the buffer.
  substitute::Result upload(substitute::Handle on) const {
    return substitute::cuMemcpyHtoDAsync_v2(address, pinned, size_bytes, on);
  }

  Buffer buffer() const { return {.handle = address, .size_bytes = size_bytes, .owner = nullptr}; }

  int index;
  std::size_t size_bytes;
  substitute::Handle context = 0;
  substitute::Handle stream = 0;
  substitute::Address address = 0;
  void* pinned = nullptr;
};

}  // namespace tensorlift::test
