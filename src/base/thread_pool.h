// Threads that wait between transfers.
#pragma once

#include <atomic>
#include <functional>
#include <future>

#include "platform/process.h"

namespace tensorlift {

// Runs `work` on a waiting thread, or on a new one, with the CPUs, signal mask and floating-point
// mode of the caller. Then it runs `done` there, when the thread can already be asked again.
// Neither may throw. Throws std::system_error if no thread can start.
void run_on_pool(std::function<void()> work, std::function<void()> done);

// Work that only saves its owner time, and so is left undone if no thread can start. It must not
// throw. Destroying the task sets `stopping`, and waits for it.
class BackgroundTask {
 public:
  explicit BackgroundTask(std::function<void(const std::atomic<bool>& stopping)> work);
  BackgroundTask(const BackgroundTask&) = delete;
  BackgroundTask& operator=(const BackgroundTask&) = delete;
  ~BackgroundTask();

 private:
  std::atomic<bool> stopping_ = false;
  std::future<void> done_;
  unsigned forks_ = fork_depth();
};

// Ends the threads that are waiting.
void stop_idle_threads();

}  // namespace tensorlift
