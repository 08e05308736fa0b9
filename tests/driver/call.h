// What every function of the driver does around its own work: it takes the lock, counts the call,
// fails it if a test asked for that, and records misuse.
#pragma once

#include <cstdio>
#include <string_view>

#include "driver/machine.h"

namespace substitute {

inline Result record(const char* function, const Misuse& misuse) {
  std::vector<std::string>& misuses = machine().report.misuses;
  misuses.push_back(std::string(function) + ": " + misuse.why);
  std::fprintf(stderr, "substitute driver: %s\n", misuses.back().c_str());
  return misuse.result;
}

// Runs `action`, or `if_failing` for the call that is to fail.
template <class Action, class IfFailing>
Result call(const char* function, const Action& action, const IfFailing& if_failing) {
  Machine& state = machine();
  const std::scoped_lock lock(state.mutex);
  ++state.report.calls[function];
  if (state.forked) {
    ++state.report.calls_after_fork;
    return kNotInitialized;
  }
  try {
    require(state.initialized || function == std::string_view("cuInit"), kNotInitialized,
            "cuInit has not succeeded");
    if (++state.call_count != state.settings.fail_call) return action(state);
    state.report.failed_function = function;
    if_failing(state);
    return kUnknown;
  } catch (const Misuse& misuse) {
    return record(function, misuse);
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
