#include "platform/threads.h"

#include <sched.h>

#include <algorithm>
#include <bit>
#include <thread>

#include "platform/posix/system.h"

namespace tensorlift {

unsigned usable_cpus() {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) == 0) return static_cast<unsigned>(CPU_COUNT(&set));
  return std::max(1U, std::thread::hardware_concurrency());  // More CPUs than a cpu_set_t holds.
}

CpuSet thread_cpus() {
  cpu_set_t set{};
  sched_getaffinity(0, sizeof set, &set);
  return std::bit_cast<CpuSet>(set);
}

void adopt_thread_cpus(const CpuSet& cpus) {
  const auto set = std::bit_cast<cpu_set_t>(cpus);
  sched_setaffinity(0, sizeof set, &set);  // It refuses the empty set of a failed query.
}

}  // namespace tensorlift
