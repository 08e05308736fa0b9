// State that a forked child must not inherit: locks, threads, and a driver's handles.
#pragma once

#include <atomic>
#include <memory>

#include "platform/process.h"

namespace tensorlift {

// The process's one `T`. It is never destroyed, so nothing runs at exit. A forked child gets a new
// one, and leaves its parent's untouched.
template <class T>
T& per_process() {
  struct Instance {
    unsigned forks;
    Instance* parents;  // Stays reachable, for leak checkers.
    T value{};
  };

  static constinit std::atomic<Instance*> current = nullptr;
  const unsigned forks = fork_depth();
  Instance* instance = current.load();
  while (instance == nullptr || instance->forks != forks) {
    std::unique_ptr<Instance> fresh(new Instance{forks, instance});
    if (current.compare_exchange_strong(instance, fresh.get())) instance = fresh.release();
  }
  return instance->value;
}

}  // namespace tensorlift
