#include "driver/api.h"

#include <algorithm>
#include <cstdio>
#include <string_view>
#include <utility>

#include "driver/machine.h"

namespace substitute {
namespace {

constexpr Handle kFirstContext = 0x100;
constexpr Handle kLastDefaultStream = 2;  // Null, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
constexpr unsigned kWriteCombined = 4;

thread_local std::vector<std::size_t> context_stack;
thread_local bool push_was_failed = false;

// Runs `action`, or `if_failing` for the call that is to fail.
template <class Action, class IfFailing>
Result call(const char* function, const Action& action, const IfFailing& if_failing) {
  Machine& state = machine();
  const std::scoped_lock lock(state.mutex);
  ++state.report.calls[function];
  try {
    require(state.initialized || function == std::string_view("cuInit"), kNotInitialized,
            "cuInit has not succeeded");
    if (++state.call_count != state.settings.fail_call) return action(state);
    state.report.failed_function = function;
    if_failing(state);
    return kUnknown;
  } catch (const Misuse& misuse) {
    state.report.misuses.push_back(std::string(function) + ": " + misuse.why);
    std::fprintf(stderr, "substitute driver: %s\n", state.report.misuses.back().c_str());
    return misuse.result;
  }
}

template <class Action>
Result call(const char* function, const Action& action) {
  return call(function, action, [](Machine&) {});
}

template <class Action>
Result release(const char* function, const Action& action) {
  return call(function, action, action);
}

std::size_t checked_gpu(int device) {
  require(device >= 0 && device < kGpus, kInvalidDevice, "there is no such device");
  return static_cast<std::size_t>(device);
}

std::size_t current_gpu() {
  require(!context_stack.empty(), kInvalidContext, "no context is current");
  require(machine().gpus.at(context_stack.back()).retains > 0, kInvalidContext,
          "the current context has been released");
  return context_stack.back();
}

// A caller whose push was made to fail has no better course than to clean up without a context.
void require_context_to_clean_up() {
  if (!push_was_failed) current_gpu();
}

std::shared_ptr<Stream> stream_of(Handle handle) {
  if (handle <= kLastDefaultStream) return machine().gpus.at(current_gpu()).default_stream;
  require(machine().streams.contains(handle), kInvalidHandle, "there is no such stream");
  return machine().streams.at(handle);
}

Event& event_of(Handle handle) {
  require(machine().events.contains(handle), kInvalidHandle, "there is no such event");
  return machine().events.at(handle);
}

Result enqueue_copy(bool to_device, Address address, const void* pointer, std::size_t size,
                    Handle handle) {
  Machine& state = machine();
  const std::shared_ptr<Stream> stream = stream_of(handle);
  require(stream->gpu == current_gpu(), kInvalidContext, "the stream is of another context");
  if (size == 0) return kSuccess;
  Work work{.to = state.device.at(address, size, "the range is outside device memory"),
            .from = state.pinned.at(reinterpret_cast<Address>(pointer), size,
                                    "the range is outside pinned memory"),
            .size_bytes = size};
  require(state.device.find(address, size)->second.gpu == stream->gpu, kInvalidValue,
          "the memory is on another GPU");
  if (!to_device) std::swap(work.to, work.from);
  if (stream->blocking) work.after = end_of(state.gpus.at(stream->gpu).default_stream);
  stream->queue.push_back(std::move(work));
  return kSuccess;
}

void raise_peak(std::uint64_t& peak, const Heap& heap) {
  peak = std::max(peak, heap.used_bytes());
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
    return kSuccess;
  });
}

Result cuCtxPushCurrent_v2(Handle context) {
  const auto push = [&](Machine& state) {
    const std::size_t gpu = context - kFirstContext;
    require(gpu < kGpus && state.gpus.at(gpu).retains > 0, kInvalidContext,
            "the context is not retained");
    context_stack.push_back(gpu);
    ++state.pushed_contexts;
    push_was_failed = false;
    return kSuccess;
  };
  return call(__func__, push, [](Machine&) { push_was_failed = true; });
}

Result cuCtxPopCurrent_v2(Handle* context) {
  return release(__func__, [&](Machine& state) {
    require(!context_stack.empty(), kInvalidContext, "no context is current");
    if (context != nullptr) *context = kFirstContext + context_stack.back();
    context_stack.pop_back();
    --state.pushed_contexts;
    return kSuccess;
  });
}

Result cuMemAlloc_v2(Address* address, std::size_t size) {
  return call(__func__, [&](Machine& state) {
    const std::size_t gpu = current_gpu();
    require(size > 0, kInvalidValue, "the size is zero");
    if (size > state.settings.memory_bytes - state.device.gpu_bytes.at(gpu)) return kOutOfMemory;
    *address = state.next_address;
    state.next_address += (size / 256 + 1) * 256;
    state.device.add(*address, make_block(gpu, size));
    raise_peak(state.report.peak_device_bytes, state.device);
    return kSuccess;
  });
}

Result cuMemFree_v2(Address address) {
  return release(__func__, [&](Machine& state) {
    require_context_to_clean_up();
    state.device.release(address);
    return kSuccess;
  });
}

Result cuMemHostAlloc(void** pointer, std::size_t size, unsigned flags) {
  return call(__func__, [&](Machine& state) {
    require(size > 0, kInvalidValue, "the size is zero");
    require((flags & kWriteCombined) == 0, kInvalidValue, "staging must be quick to read");
    const Block block = make_block(current_gpu(), size);
    *pointer = block.bytes.get();
    state.pinned.add(reinterpret_cast<Address>(*pointer), block);
    raise_peak(state.report.peak_pinned_bytes, state.pinned);
    return kSuccess;
  });
}

Result cuMemFreeHost(void* pointer) {
  return release(__func__, [&](Machine& state) {
    require_context_to_clean_up();
    state.pinned.release(reinterpret_cast<Address>(pointer));
    return kSuccess;
  });
}

Result cuStreamCreate(Handle* stream, unsigned flags) {
  return call(__func__, [&](Machine& state) {
    require(flags <= kStreamNonBlocking, kInvalidValue, "the flags are unknown");
    const Stream created{.gpu = current_gpu(), .blocking = flags != kStreamNonBlocking};
    *stream = state.next_handle++;
    state.streams.emplace(*stream, std::make_shared<Stream>(created));
    return kSuccess;
  });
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
  return call(__func__, [&](Machine&) {
    require(flags == 0, kInvalidValue, "the flags are valid only in a capture");
    stream_of(stream)->queue.push_back({.after = event_of(event).marker});
    return kSuccess;
  });
}

Result cuStreamSynchronize(Handle stream) {
  const auto run = [&](Machine&) {
    run_until(end_of(stream_of(stream)));
    return kSuccess;
  };
  return call(__func__, run, [&](Machine& state) {
    for (Work& work : stream_of(stream)->queue) {
      if (std::exchange(work.size_bytes, 0) > 0) ++state.report.lost_copies;
    }
    run(state);
  });
}

Result cuEventCreate(Handle* event, unsigned /*flags*/) {
  return call(__func__, [&](Machine& state) {
    const Event created{current_gpu()};
    *event = state.next_handle++;
    state.events.emplace(*event, created);
    return kSuccess;
  });
}

Result cuEventRecord(Handle event, Handle stream) {
  return call(__func__, [&](Machine&) {
    require(event_of(event).gpu == stream_of(stream)->gpu, kInvalidHandle,
            "the event and the stream are of different contexts");
    event_of(event).marker = end_of(stream_of(stream));
    return kSuccess;
  });
}

Result cuEventDestroy_v2(Handle event) {
  return release(__func__, [&](Machine& state) {
    require(state.events.erase(event) == 1, kInvalidHandle, "there is no such event");
    return kSuccess;
  });
}

Result cuMemcpyHtoDAsync_v2(Address to, const void* from, std::size_t size, Handle stream) {
  return call(__func__, [&](Machine&) { return enqueue_copy(true, to, from, size, stream); });
}

Result cuMemcpyDtoHAsync_v2(void* to, Address from, std::size_t size, Handle stream) {
  return call(__func__, [&](Machine&) { return enqueue_copy(false, from, to, size, stream); });
}

}  // namespace substitute
