#include "driver/api.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "driver/call.h"
#include "driver/contexts.h"
#include "driver/copies.h"
#include "driver/memory.h"

namespace substitute {
namespace {

constexpr unsigned kWriteCombined = 4;

thread_local bool push_was_failed = false;

// A caller whose push was made to fail has no better course than to clean up without a context.
void require_context_to_clean_up() {
  if (!push_was_failed) current_gpu();
}

// What a wait that fails does.
void lose_copies_until(const Marker& marker) {
  if (is_reached(marker)) return;
  Stream& stream = *marker.stream;
  for (std::size_t i = 0; i < marker.position - stream.finished; ++i) {
    if (std::exchange(stream.queue[i].size_bytes, 0) > 0) ++machine().report.lost_copies;
  }
  run_until(marker);
}

}  // namespace

Result cuInit(unsigned flags) {
  return call(__func__, [&](Machine& state) {
    require(flags == 0, kInvalidValue, "the flags must be zero");
    state.initialized = true;
    return kSuccess;
  });
}

Result cuGetErrorName(Result error, const char** name) {
  switch (error) {
    case kSuccess: *name = "CUDA_SUCCESS"; break;
    case kInvalidValue: *name = "CUDA_ERROR_INVALID_VALUE"; break;
    case kOutOfMemory: *name = "CUDA_ERROR_OUT_OF_MEMORY"; break;
    case kNotInitialized: *name = "CUDA_ERROR_NOT_INITIALIZED"; break;
    case kInvalidDevice: *name = "CUDA_ERROR_INVALID_DEVICE"; break;
    case kInvalidContext: *name = "CUDA_ERROR_INVALID_CONTEXT"; break;
    case kInvalidHandle: *name = "CUDA_ERROR_INVALID_HANDLE"; break;
    case kNotReady: *name = "CUDA_ERROR_NOT_READY"; break;
    case kContextIsDestroyed: *name = "CUDA_ERROR_CONTEXT_IS_DESTROYED"; break;
    case kAssert: *name = "CUDA_ERROR_ASSERT"; break;
    case kAlreadyRegistered: *name = "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED"; break;
    case kNotRegistered: *name = "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED"; break;
    case kNotSupported: *name = "CUDA_ERROR_NOT_SUPPORTED"; break;
    case kUnknown: *name = "CUDA_ERROR_UNKNOWN"; break;
    default: *name = nullptr; return kInvalidValue;
  }
  return kSuccess;
}

Result cuDeviceGetCount(int* count) {
  return call(__func__, [&](Machine&) {
    *count = kGpus;
    return kSuccess;
  });
}

Result cuDeviceGet(int* device, int ordinal) {
  return call(__func__, [&](Machine&) {
    if (ordinal < 0 || ordinal >= kGpus) return kInvalidDevice;
    *device = ordinal;
    return kSuccess;
  });
}

Result cuDeviceGetName(char* name, int size, int device) {
  return call(__func__, [&](Machine&) {
    std::snprintf(name, static_cast<std::size_t>(size), "Substitute GPU %zu", checked_gpu(device));
    return kSuccess;
  });
}

Result cuDeviceTotalMem_v2(std::size_t* size, int device) {
  return call(__func__, [&](Machine& state) {
    checked_gpu(device);
    *size = state.settings.memory_bytes;
    return kSuccess;
  });
}

Result cuDevicePrimaryCtxRetain(Handle* context, int device) {
  return call(__func__, [&](Machine& state) {
    ++state.gpus.at(checked_gpu(device)).retains;
    create_context(checked_gpu(device));
    *context = kFirstContext + checked_gpu(device);
    return kSuccess;
  });
}

Result cuDevicePrimaryCtxRelease_v2(int device) {
  return release(__func__, [&](Machine& state) {
    const std::size_t gpu = checked_gpu(device);
    int& retains = state.gpus.at(gpu).retains;
    require(retains > 0, kInvalidContext, "the context is not retained");
    require(--retains > 0 || state.device.gpu_bytes.at(gpu) + state.pinned.gpu_bytes.at(gpu) == 0,
            kInvalidContext, "the last release destroys memory that is still in use");
    if (retains == 0) state.gpus.at(gpu).context_id = 0;
    return kSuccess;
  });
}

Result cuDevicePrimaryCtxReset_v2(int device) {
  return release(__func__, [&](Machine& state) {
    state.destroy_context(checked_gpu(device));
    return kSuccess;
  });
}

Result cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return call(__func__, [&](Machine& state) {
    *flags = 0;
    *active = state.gpus.at(checked_gpu(device)).context_id != 0 ? 1 : 0;
    return kSuccess;
  });
}

Result cuCtxGetId(Handle context, unsigned long long* id) {
  return call(__func__, [&](Machine& state) {
    const Gpu& gpu = state.gpus.at(retained_gpu(context == 0 ? current_context() : context));
    if (gpu.context_id == 0) return kContextIsDestroyed;
    *id = gpu.context_id;
    return kSuccess;
  });
}

Result cuCtxPushCurrent_v2(Handle context) {
  const auto push = [&](Machine& state) {
    retained_gpu(context);
    push_context(context);
    ++state.pushed_contexts;
    push_was_failed = false;
    return kSuccess;
  };
  return call(__func__, push, [](Machine&) { push_was_failed = true; });
}

Result cuCtxPopCurrent_v2(Handle* context) {
  return release(__func__, [&](Machine& state) {
    const Handle popped = pop_context();
    if (context != nullptr) *context = popped;
    --state.pushed_contexts;
    return kSuccess;
  });
}

Result cuMemAlloc_v2(Address* address, std::size_t size) {
  return call(__func__, [&](Machine&) { return allocate_on_device(address, size); });
}

Result cuMemFree_v2(Address address) {
  return release(__func__, [&](Machine& state) {
    require_context_to_clean_up();
    state.device.release(address);
    return kSuccess;
  });
}

Result cuMemHostAlloc(void** pointer, std::size_t size, unsigned flags) {
  return call(__func__, [&](Machine&) {
    require((flags & kWriteCombined) == 0, kInvalidValue, "staging must be quick to read");
    return allocate_pinned(pointer, size);
  });
}

Result cuMemFreeHost(void* pointer) {
  return release(__func__, [&](Machine&) {
    require_context_to_clean_up();
    return free_pinned(pointer);
  });
}

Result cuMemHostRegister_v2(void* pointer, std::size_t size, unsigned flags) {
  return call(__func__, [&](Machine&) { return register_host(pointer, size, flags); });
}

Result cuMemHostUnregister(void* pointer) {
  return release(__func__, [&](Machine&) {
    require_context_to_clean_up();
    return unregister_host(pointer);
  });
}

Result cuStreamCreate(Handle* stream, unsigned flags) {
  return call(__func__, [&](Machine&) { return create_stream(stream, flags); });
}

Result cuStreamDestroy_v2(Handle stream) {
  return release(__func__, [&](Machine& state) {
    const auto node = state.streams.extract(stream);
    require(!node.empty(), kInvalidHandle, "there is no such stream");
    require(std::ranges::none_of(node.mapped()->queue, &Work::size_bytes), kInvalidValue,
            "copies are in flight, and nothing can wait for them now");
    return kSuccess;
  });
}

Result cuStreamWaitEvent(Handle stream, Handle event, unsigned flags) {
  return call(__func__, [&](Machine&) { return wait_for_event(stream, event, flags); });
}

Result cuStreamSynchronize(Handle stream) {
  const auto run = [&](Machine&) {
    run_until(end_of(stream_of(stream)));
    return kSuccess;
  };
  return call(__func__, run, [&](Machine&) { lose_copies_until(end_of(stream_of(stream))); });
}

Result cuStreamQuery(Handle stream) {
  return call(__func__,
              [&](Machine&) { return stream_of(stream)->queue.empty() ? kSuccess : kNotReady; });
}

Result cuEventCreate(Handle* event, unsigned /*flags*/) {
  return call(__func__, [&](Machine&) { return create_event(event); });
}

Result cuEventRecord(Handle event, Handle stream) {
  return call(__func__, [&](Machine&) { return record_event(event, stream); });
}

Result cuEventQuery(Handle event) {
  return call(__func__,
              [&](Machine&) { return is_reached(event_of(event).marker) ? kSuccess : kNotReady; });
}

Result cuEventSynchronize(Handle event) {
  const auto run = [&](Machine&) {
    run_until(event_of(event).marker);
    return kSuccess;
  };
  return call(__func__, run, [&](Machine&) { lose_copies_until(event_of(event).marker); });
}

Result cuEventDestroy_v2(Handle event) {
  return release(__func__, [&](Machine& state) {
    require(state.events.erase(event) == 1, kInvalidHandle, "there is no such event");
    return kSuccess;
  });
}

Result cuMemcpyHtoDAsync_v2(Address to, const void* from, std::size_t size, Handle stream) {
  return call(__func__, [&](Machine&) {
    return enqueue_copy({to, address_of(from), size}, Direction::to_device, stream);
  });
}

Result cuMemcpyDtoHAsync_v2(void* to, Address from, std::size_t size, Handle stream) {
  return call(__func__, [&](Machine&) {
    return enqueue_copy({address_of(to), from, size}, Direction::to_host, stream);
  });
}

Result cuMemcpyBatchAsync(const Address* to, const Address* from, const std::size_t* sizes,
                          std::size_t count, const CopyAttributes* attributes,
                          const std::size_t* attribute_starts, std::size_t attribute_count,
                          std::size_t* failed_index, Handle stream) {
  if (failed_index != nullptr) *failed_index = SIZE_MAX;
  return call(__func__, [&](Machine&) {
    require(failed_index != nullptr, kInvalidValue,
            "there is no place for the index of a failed copy");
    return enqueue_batch({to, from, sizes, count, attributes, attribute_starts, attribute_count},
                         *failed_index, stream);
  });
}

Result cuMemcpyBatchAsync_v2(const Address* to, const Address* from, const std::size_t* sizes,
                             std::size_t count, const CopyAttributes* attributes,
                             const std::size_t* attribute_starts, std::size_t attribute_count,
                             Handle stream) {
  return call(__func__, [&](Machine&) {
    std::size_t failed_index = 0;
    return enqueue_batch({to, from, sizes, count, attributes, attribute_starts, attribute_count},
                         failed_index, stream);
  });
}

}  // namespace substitute
