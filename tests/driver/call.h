// What every function of the driver does around its own work: it takes the lock, counts the call,
// fails it if a test asked for that, and records misuse.
#pragma once

#include <cstdio>
#include <string_view>

#include "driver/machine.h"

namespace substitute {

inline bool needs_sound_context(std::string_view function) {
  return function.starts_with("cuMem") || function.starts_with("cuStream") ||
         function.starts_with("cuEvent");
}

// Runs `action` unless a kernel has failed. A wait may be what brings that to light.
template <class Action>
Result unless_faulted(Machine& state, const Action& action) {
  const Result result = state.fault == kSuccess ? action(state) : state.fault;
  return state.fault == kSuccess ? result : state.fault;
}

// Runs `action`, or `if_failing` for the call that is to fail.
template <class Action, class IfFailing>
Result call(const char* function, const Action& action, const IfFailing& if_failing) {
  Machine& state = machine();
  const std::scoped_lock lock(state.mutex);
  ++state.report.calls[function];
  // torch asks for the state of a context whenever it leaves a device, also at exit.
  if (state.settings.prints_calls && function != std::string_view("cuDevicePrimaryCtxGetState")) {
    std::fprintf(stderr, "substitute driver: call of %s\n", function);
  }
  if (state.forked) {
    ++state.report.calls_after_fork;
    return kNotInitialized;
  }
  try {
    require(state.initialized || function == std::string_view("cuInit"), kNotInitialized,
            "cuInit has not succeeded");
    if (++state.call_count != state.settings.fail_call) {
      return needs_sound_context(function) ? unless_faulted(state, action) : action(state);
    }
    state.report.failed_function = function;
    if_failing(state);
    return kUnknown;
  } catch (const Misuse& misuse) {
    return state.record(function, misuse);
  }
}

template <class Action>
Result call(const char* function, const Action& action) {
  return call(function, action, [](Machine&) {});
}

// A call that does its work even when it is made to fail.
template <class Action>
Result release(const char* function, const Action& action) {
  return call(function, action, action);
}

}  // namespace substitute
