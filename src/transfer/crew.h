// The worker threads of one transfer, and the thread that waits for them.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <mutex>

namespace tensorlift {

class Crew {
 public:
  // Runs `work(0)` to `work(count - 1)`, each on a thread of its own. Meanwhile the calling thread
  // runs posted tasks, and `tick` about twenty times a second. Once every thread has ended, throws
  // the first exception that any of them threw.
  void run(unsigned count, const std::function<void(unsigned)>& work,
           const std::function<void()>& tick);

  // Has the calling thread of `run` do `task`. After a failure, tasks are skipped.
  std::future<void> post(std::function<void()> task);

  // Workers poll this, and return early.
  bool stopping() const { return stopping_.load(std::memory_order_relaxed); }

  // Runs `work`. What it throws stops the crew.
  void attempt(const std::function<void()>& work) noexcept;

 private:
  void serve(const std::function<void()>& tick);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::packaged_task<void()>> tasks_;
  unsigned working_ = 0;
  std::exception_ptr failure_;
  std::atomic<bool> stopping_ = false;
};

}  // namespace tensorlift
