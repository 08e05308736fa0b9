// The workers of one transfer: their threads and their staging, and the thread that waits for them.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <future>
#include <list>
#include <mutex>

#include "plan/sizing.h"
#include "transfer/staging_pool.h"

namespace tensorlift {

class WorkerGroup {
 public:
  WorkerGroup(const Sizing& sizing, std::uint64_t total_bytes);

  const Sizing& sizing() const { return sizing_; }

  StagingBudget& budget() { return budget_; }

  // If not, the calling thread is the one worker.
  bool is_threaded() const { return is_threaded_; }

  // Runs `work(number)` for each worker. Meanwhile the calling thread runs posted tasks, and `tick`
  // about twenty times a second. Once all have ended, throws the first exception that any threw.
  void run(const std::function<void(unsigned)>& work, const std::function<void()>& tick);

  // After `run`: leaves the pool the slots that any later transfer to this device will want.
  void keep_slots_for(Device& device);

  // Has the calling thread of `run` do `task`, even after a failure. Tasks run in order.
  std::future<void> post(std::function<void()> task);

  // Workers poll this, and return early.
  bool stopping() const { return stopping_.load(std::memory_order_relaxed); }

  // The same for the group, if any, that has started this thread: for a source that waits long.
  static bool is_this_thread_stopping();

  // Runs `work`. What it throws stops all the workers.
  void attempt(const std::function<void()>& work) noexcept;

 private:
  // False if no thread can start.
  bool start(const std::function<void(unsigned)>& work);
  void serve(const std::function<void()>& tick);

  Sizing sizing_;
  StagingBudget budget_;
  bool is_threaded_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<std::packaged_task<void()>> tasks_;
  unsigned working_ = 0;
  std::exception_ptr failure_;
  std::atomic<bool> stopping_ = false;
};

}  // namespace tensorlift
