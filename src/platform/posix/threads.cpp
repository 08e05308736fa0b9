#include "platform/threads.h"

#include <pthread.h>

#include <csignal>
#include <cstring>

#include "platform/posix/system.h"

namespace tensorlift {

ThreadSettings thread_settings() {
  ThreadSettings settings{.cpus = thread_cpus()};
  sigset_t signals{};
  static_assert(sizeof signals <= sizeof settings.blocked_signals);
  pthread_sigmask(SIG_BLOCK, nullptr, &signals);
  std::memcpy(settings.blocked_signals.data(), &signals, sizeof signals);
  return settings;
}

void adopt_thread_settings(const ThreadSettings& settings) {
  sigset_t signals{};
  std::memcpy(&signals, settings.blocked_signals.data(), sizeof signals);
  adopt_thread_cpus(settings.cpus);
  pthread_sigmask(SIG_SETMASK, &signals, nullptr);
}

void block_signals() {
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace tensorlift
