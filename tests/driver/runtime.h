// What every function of the CUDA runtime does around its own work.
//
// The runtime keeps no state of its own but the last error. Its streams, events and memory are the
// driver's, and its current device is that of the thread's current context. Its error codes have
// the values of the driver's, and no call of it is made to fail by `Settings::fail_call`.
#pragma once

#include "driver/call.h"
#include "driver/contexts.h"

namespace substitute {

// The calling thread's, which stays until cudaGetLastError.
Result& last_error();

// GPU 0 on a thread without a context.
std::size_t current_device();

// Makes the GPU's primary context current, and creates it if need be.
void set_device(std::size_t gpu);

// For a function that needs no context.
template <class Action>
Result runtime_call(const char* function, const Action& action) {
  Machine& state = machine();
  const std::scoped_lock lock(state.mutex);
  ++state.report.calls[function];
  if (state.forked) {
    ++state.report.calls_after_fork;
    return last_error() = kNotInitialized;
  }
  state.initialized = true;
  try {
    const Result result = action(state);
    if (result != kSuccess && result != kNotReady) last_error() = result;
    return result;
  } catch (const Misuse& misuse) {
    return last_error() = state.record(function, misuse);
  }
}

// For a function of a stream or an event. Each has a context already, but for the default streams.
template <class Action>
Result handle_call(const char* function, Handle handle, const Action& action) {
  return runtime_call(function, [&](Machine& state) {
    if (handle <= kLastDefaultStream) set_device(current_device());
    return unless_faulted(state, action);
  });
}

// For a function that works in the current device's context, and so creates it.
template <class Action>
Result context_call(const char* function, const Action& action) {
  return handle_call(function, kLegacyStream, action);
}

}  // namespace substitute
