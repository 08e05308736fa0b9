#include "platform/threads.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <bit>
#include <csignal>
#include <thread>

namespace tensorlift {

unsigned usable_cpus() {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) == 0) return static_cast<unsigned>(CPU_COUNT(&set));
  return std::max(1U, std::thread::hardware_concurrency());  // More CPUs than a cpu_set_t holds.
}

ThreadSettings thread_settings() {
  cpu_set_t cpus{};
  sigset_t signals{};
  sched_getaffinity(0, sizeof cpus, &cpus);
  pthread_sigmask(SIG_BLOCK, nullptr, &signals);
  return {std::bit_cast<decltype(ThreadSettings::cpus)>(cpus),
          std::bit_cast<decltype(ThreadSettings::blocked_signals)>(signals)};
}

void adopt_thread_settings(const ThreadSettings& settings) {
  const auto cpus = std::bit_cast<cpu_set_t>(settings.cpus);
  const auto signals = std::bit_cast<sigset_t>(settings.blocked_signals);
  sched_setaffinity(0, sizeof cpus, &cpus);  // It refuses the empty set of a failed query.
  pthread_sigmask(SIG_SETMASK, &signals, nullptr);
}

void block_signals() {
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace tensorlift
