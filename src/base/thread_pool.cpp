#include "base/thread_pool.h"

#include <cfenv>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "base/per_process.h"
#include "platform/process.h"
#include "platform/threads.h"

namespace tensorlift {
namespace {

constexpr std::size_t kMaxIdleThreads = 16;  // As many as one transfer can use.

struct Task {
  std::function<void()> work;
  std::function<void()> done;
  ThreadSettings settings = thread_settings();
  std::fenv_t arithmetic{};
};

struct PoolThread {
  std::thread thread;
  std::condition_variable woken;
  std::optional<Task> task;
  bool stopping = false;
};

class ThreadPool {
 public:
  ThreadPool() { idle_.reserve(kMaxIdleThreads); }

  void run(Task task) {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) {
      auto fresh = std::make_shared<PoolThread>();
      fresh->task = std::move(task);
      fresh->thread = std::thread([this, fresh] { serve(fresh); });
      return;
    }
    idle_.back()->task = std::move(task);
    idle_.back()->woken.notify_one();
    idle_.pop_back();
  }

  void stop_idle() {
    std::vector<std::shared_ptr<PoolThread>> stopped;
    {
      const std::lock_guard lock(mutex_);
      stopped = idle_;
      idle_.clear();
      for (const auto& each : stopped) {
        each->stopping = true;
        each->woken.notify_one();
      }
    }
    for (const auto& each : stopped) each->thread.join();
  }

 private:
  void serve(const std::shared_ptr<PoolThread>& self) {
    while (std::optional<Task> task = next_task(*self)) {
      adopt_thread_settings(task->settings);
      std::fesetenv(&task->arithmetic);
      task->work();
      block_signals();  // A program may wait for a signal that it has blocked in all its threads.
      const bool stays = rejoin(self);
      task->done();
      if (!stays) return;
    }
  }

  std::optional<Task> next_task(PoolThread& self) {
    std::unique_lock lock(mutex_);
    self.woken.wait(lock, [&] { return self.task || self.stopping; });
    return std::exchange(self.task, std::nullopt);
  }

  bool rejoin(const std::shared_ptr<PoolThread>& self) {
    const std::lock_guard lock(mutex_);
    if (idle_.size() == kMaxIdleThreads) {
      self->thread.detach();
      return false;
    }
    idle_.push_back(self);
    return true;
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<PoolThread>> idle_;
};

}  // namespace

void run_on_pool(std::function<void()> work, std::function<void()> done) {
  Task task{std::move(work), std::move(done)};
  std::fegetenv(&task.arithmetic);
  per_process<ThreadPool>().run(std::move(task));
}

BackgroundTask::BackgroundTask(std::function<void(const std::atomic<bool>& stopping)> work) {
  const auto done = std::make_shared<std::promise<void>>();
  done_ = done->get_future();
  try {
    run_on_pool([this, work = std::move(work)] { work(stopping_); }, [done] { done->set_value(); });
  } catch (const std::system_error&) {
    done->set_value();
  }
}

BackgroundTask::~BackgroundTask() {
  stopping_ = true;
  if (forks_ == fork_depth()) done_.wait();
}

void stop_idle_threads() {
  per_process<ThreadPool>().stop_idle();
}

}  // namespace tensorlift
