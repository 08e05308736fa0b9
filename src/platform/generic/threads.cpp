// POSIX ties no thread to a CPU.
#include "platform/threads.h"

#include <algorithm>
#include <thread>

#include "platform/posix/system.h"

namespace tensorlift {

unsigned usable_cpus() {
  return std::max(1U, std::thread::hardware_concurrency());
}

CpuSet thread_cpus() {
  return {};
}

void adopt_thread_cpus(const CpuSet& /*cpus*/) {}

}  // namespace tensorlift
