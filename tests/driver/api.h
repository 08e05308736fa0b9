// The part of the CUDA driver's interface that the substitute implements.
#pragma once

#include <cstddef>
#include <cstdint>

namespace substitute {

// The values of CUresult.
enum Result : int {  // NOLINT(performance-enum-size): the driver's ABI.
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotReady = 600,
  kContextIsDestroyed = 709,
  kAssert = 710,
  kAlreadyRegistered = 712,
  kNotRegistered = 713,
  kNotSupported = 801,
  kUnknown = 999,
};

// A context, stream or event. The driver's are pointers, which are passed in the same way.
using Handle = std::uintptr_t;
using Address = std::uint64_t;

inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kRegisterPortable = 1;

// The values of CUmemcpySrcAccessOrder.
inline constexpr int kSourceInStreamOrder = 1;
inline constexpr int kSourceDuringCall = 2;
inline constexpr int kSourceInAnyOrder = 3;

// CUmemcpyAttributes.
struct CopyAttributes {
  struct Location {
    int type = 0;
    int id = 0;
  };

  int source_order = 0;
  Location source_hint{};
  Location destination_hint{};
  unsigned flags = 0;
};

extern "C" {
Result cuInit(unsigned flags);
Result cuGetErrorName(Result error, const char** name);
Result cuDeviceGetCount(int* count);
Result cuDeviceGet(int* device, int ordinal);
Result cuDeviceGetName(char* name, int size, int device);
Result cuDeviceTotalMem_v2(std::size_t* size, int device);
Result cuDevicePrimaryCtxRetain(Handle* context, int device);
Result cuDevicePrimaryCtxRelease_v2(int device);
Result cuDevicePrimaryCtxReset_v2(int device);
Result cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active);
Result cuCtxGetId(Handle context, unsigned long long* id);
Result cuCtxPushCurrent_v2(Handle context);
Result cuCtxPopCurrent_v2(Handle* context);
Result cuMemAlloc_v2(Address* address, std::size_t size);
Result cuMemFree_v2(Address address);
Result cuMemHostAlloc(void** pointer, std::size_t size, unsigned flags);
Result cuMemFreeHost(void* pointer);
Result cuMemHostRegister_v2(void* pointer, std::size_t size, unsigned flags);
Result cuMemHostUnregister(void* pointer);
Result cuStreamCreate(Handle* stream, unsigned flags);
Result cuStreamDestroy_v2(Handle stream);
Result cuStreamWaitEvent(Handle stream, Handle event, unsigned flags);
Result cuStreamSynchronize(Handle stream);
Result cuStreamQuery(Handle stream);
Result cuEventCreate(Handle* event, unsigned flags);
Result cuEventRecord(Handle event, Handle stream);
Result cuEventQuery(Handle event);
Result cuEventSynchronize(Handle event);
Result cuEventDestroy_v2(Handle event);
Result cuMemcpyHtoDAsync_v2(Address to, const void* from, std::size_t size, Handle stream);
Result cuMemcpyDtoHAsync_v2(void* to, Address from, std::size_t size, Handle stream);
Result cuMemcpyBatchAsync(const Address* to, const Address* from, const std::size_t* sizes,
                          std::size_t count, const CopyAttributes* attributes,
                          const std::size_t* attribute_starts, std::size_t attribute_count,
                          std::size_t* failed_index, Handle stream);
Result cuMemcpyBatchAsync_v2(const Address* to, const Address* from, const std::size_t* sizes,
                             std::size_t count, const CopyAttributes* attributes,
                             const std::size_t* attribute_starts, std::size_t attribute_count,
                             Handle stream);
}

}  // namespace substitute
