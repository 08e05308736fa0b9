#include "platform/threads.h"

#include <algorithm>
#include <bit>

#include "platform/windows/win32.h"

namespace tensorlift {

unsigned usable_cpus() {
  DWORD_PTR process = 0;
  DWORD_PTR system = 0;
  // A mask covers one group of up to 64 CPUs, so it counts only where it has been narrowed.
  if (GetProcessAffinityMask(GetCurrentProcess(), &process, &system) != 0 && process != system) {
    return static_cast<unsigned>(std::max(1, std::popcount(process)));
  }
  return std::max<unsigned>(1, GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
}

// A thread gets its CPUs from the process, and there are no signals to block.
ThreadSettings thread_settings() {
  return {};
}

void adopt_thread_settings(const ThreadSettings& /*settings*/) {}

void block_signals() {}

}  // namespace tensorlift
