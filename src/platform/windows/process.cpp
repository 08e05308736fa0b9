#include "platform/process.h"

#include <algorithm>

#include "platform/windows/win32.h"
// It needs windows.h, which the header above includes.
#include <psapi.h>

namespace tensorlift {
namespace {

PROCESS_MEMORY_COUNTERS memory_counters() {
  PROCESS_MEMORY_COUNTERS counters{};
  GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters);
  return counters;
}

}  // namespace

// There are no forks.
unsigned fork_depth() {
  return 0;
}

std::uint64_t peak_resident_bytes() {
  return memory_counters().PeakWorkingSetSize;
}

std::uint64_t anonymous_resident_bytes() {
  // Windows counts what is private and what is resident, but not what is both. Each is a bound.
  const PROCESS_MEMORY_COUNTERS counters = memory_counters();
  return std::min(counters.PagefileUsage, counters.WorkingSetSize);
}

std::string environment_text(const char* variable) {
  return to_utf8(environment_variable(variable));
}

bool stderr_is_terminal() {
  HANDLE console = GetStdHandle(STD_ERROR_HANDLE);
  DWORD mode = 0;
  // A console acts as a terminal, and obeys escape sequences, only once it is asked to.
  return GetConsoleMode(console, &mode) != 0 &&
         SetConsoleMode(console, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING) != 0;
}

}  // namespace tensorlift
