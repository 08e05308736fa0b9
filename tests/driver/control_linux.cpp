// The controls that python/tests/support/cuda_substitute reaches through ctypes.
#include <string_view>

#include "driver/contexts.h"

namespace substitute {
namespace {

std::uint64_t calls_containing(std::string_view part) {
  std::uint64_t total = 0;
  for (const auto& [function, count] : machine().report.calls) {
    if (function.find(part) != std::string::npos) total += count;
  }
  return total;
}

}  // namespace

extern "C" {

// The calls of the function `name`, or one of these totals.
std::uint64_t substitute_count(const char* name) {
  Machine& state = machine();
  const std::scoped_lock lock(state.mutex);
  const std::string_view what = name;
  if (what == "calls") return calls_containing("");
  if (what == "calls_after_fork") return state.report.calls_after_fork;
  if (what == "copy_calls") return calls_containing("Memcpy");
  if (what == "pageable_copies") return state.report.pageable_copies;
  if (what == "pinned_bytes") return state.pinned.used_bytes();
  if (what == "pins") return state.report.pins;
  if (what == "streams_created") return calls_containing("StreamCreate");
  const auto calls = state.report.calls.find(name);
  return calls == state.report.calls.end() ? 0 : calls->second;
}

bool substitute_is_initialized() {
  const std::scoped_lock lock(machine().mutex);
  return machine().initialized;
}

bool substitute_has_context(int device) {
  const std::scoped_lock lock(machine().mutex);
  return device >= 0 && device < kGpus && machine().gpus.at(checked_gpu(device)).context_id != 0;
}

// One on each line. The text lasts until the thread's next call.
const char* substitute_misuses() {
  thread_local std::string text;
  text.clear();
  for (const std::string& misuse : report().misuses) text += misuse + '\n';
  return text.c_str();
}

void substitute_forget_misuses() {
  const std::scoped_lock lock(machine().mutex);
  machine().report.misuses.clear();
}

void substitute_refuse_pinning(bool refuses) {
  const std::scoped_lock lock(machine().mutex);
  machine().settings.refuses_pinning = refuses;
}

void substitute_refuse_batches(bool refuses) {
  const std::scoped_lock lock(machine().mutex);
  machine().settings.refuses_batches = refuses;
}

void substitute_print_calls() {
  const std::scoped_lock lock(machine().mutex);
  machine().settings.prints_calls = true;
}

}  // extern "C"
}  // namespace substitute
