// NVIDIA's driver, loaded at run time. The declarations follow cuda.h, which the build does
// without.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tensorlift::cuda {

// On Windows the driver's functions are __stdcall, which differs from the default in 32 bits only.
static_assert(sizeof(void*) == 8, "only 64-bit hosts are supported");

using Result = int;
using Ordinal = int;
using Address = std::uint64_t;
using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;

inline constexpr Result kSuccess = 0;
inline constexpr Result kOutOfMemory = 2;
inline constexpr Result kInvalidContext = 201;
inline constexpr Result kContextIsDestroyed = 709;
inline constexpr Result kNotSupported = 801;
inline constexpr unsigned kRegisterPortable = 1;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventDisableTiming = 2;

// CUmemcpyAttributes, for copies that read their sources in stream order.
struct CopyAttributes {
  int source_access_order = 1;
  std::array<int, 2> source_location{};
  std::array<int, 2> destination_location{};
  unsigned flags = 0;
};

// Our name, the exported symbol, the parameters.
#define TENSORLIFT_CUDA_FUNCTIONS(X)                                                 \
  X(init, cuInit, unsigned)                                                          \
  X(error_name, cuGetErrorName, Result, const char**)                                \
  X(device_count, cuDeviceGetCount, int*)                                            \
  X(device_get, cuDeviceGet, Ordinal*, int)                                          \
  X(device_name, cuDeviceGetName, char*, int, Ordinal)                               \
  X(device_memory, cuDeviceTotalMem_v2, std::size_t*, Ordinal)                       \
  X(context_retain, cuDevicePrimaryCtxRetain, Context*, Ordinal)                     \
  X(context_release, cuDevicePrimaryCtxRelease_v2, Ordinal)                          \
  X(context_push, cuCtxPushCurrent_v2, Context)                                      \
  X(context_pop, cuCtxPopCurrent_v2, Context*)                                       \
  X(allocate, cuMemAlloc_v2, Address*, std::size_t)                                  \
  X(release, cuMemFree_v2, Address)                                                  \
  X(pin, cuMemHostRegister_v2, void*, std::size_t, unsigned)                         \
  X(unpin, cuMemHostUnregister, void*)                                               \
  X(stream_create, cuStreamCreate, Stream*, unsigned)                                \
  X(stream_destroy, cuStreamDestroy_v2, Stream)                                      \
  X(stream_wait_event, cuStreamWaitEvent, Stream, Event, unsigned)                   \
  X(stream_synchronize, cuStreamSynchronize, Stream)                                 \
  X(event_create, cuEventCreate, Event*, unsigned)                                   \
  X(event_record, cuEventRecord, Event, Stream)                                      \
  X(event_destroy, cuEventDestroy_v2, Event)                                         \
  X(copy_to_device, cuMemcpyHtoDAsync_v2, Address, const void*, std::size_t, Stream) \
  X(copy_to_host, cuMemcpyDtoHAsync_v2, void*, Address, std::size_t, Stream)

// Null in a driver before 12.0, 12.8 and 13.0, in that order.
#define TENSORLIFT_CUDA_NEWER_FUNCTIONS(X)                                            \
  X(context_id, cuCtxGetId, Context, unsigned long long*)                             \
  X(copy_batch_12, cuMemcpyBatchAsync, Address*, Address*, std::size_t*, std::size_t, \
    CopyAttributes*, std::size_t*, std::size_t, std::size_t*, Stream)                 \
  X(copy_batch, cuMemcpyBatchAsync_v2, Address*, Address*, std::size_t*, std::size_t, \
    CopyAttributes*, std::size_t*, std::size_t, Stream)

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is a declarator.
#define TENSORLIFT_DECLARE(name, symbol, ...) Result (*name)(__VA_ARGS__) = nullptr;
  TENSORLIFT_CUDA_FUNCTIONS(TENSORLIFT_DECLARE)
  TENSORLIFT_CUDA_NEWER_FUNCTIONS(TENSORLIFT_DECLARE)
#undef TENSORLIFT_DECLARE

  // Such as "CUDA_ERROR_NO_DEVICE".
  std::string_view describe(Result result) const;
};

// Loads and starts the driver once. If that failed, every call throws `unavailable`.
const Driver& driver();

}  // namespace tensorlift::cuda
