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

struct Errand {
  std::function<void()> work;
  std::function<void()> done;
  ThreadSettings settings = thread_settings();
  std::fenv_t arithmetic{};
};

struct PoolThread {
  std::thread thread;
  std::condition_variable woken;
  std::optional<Errand> errand;
  bool stopping = false;
};

class ThreadPool {
 public:
  ThreadPool() { idle_.reserve(kMaxIdleThreads); }

  void run(Errand errand) {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) {
      auto fresh = std::make_shared<PoolThread>();
      fresh->errand = std::move(errand);
      fresh->thread = std::thread([this, fresh] { serve(fresh); });
      return;
    }
    idle_.back()->errand = std::move(errand);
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
    while (std::optional<Errand> errand = next_errand(*self)) {
      adopt_thread_settings(errand->settings);
      std::fesetenv(&errand->arithmetic);
      errand->work();
      block_signals();  // A program may wait for a signal that it has blocked in all its threads.
      const bool stays = rejoin(self);
      errand->done();
      if (!stays) return;
    }
  }

  std::optional<Errand> next_errand(PoolThread& self) {
    std::unique_lock lock(mutex_);
    self.woken.wait(lock, [&] { return self.errand || self.stopping; });
    return std::exchange(self.errand, std::nullopt);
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
  Errand errand{std::move(work), std::move(done)};
  std::fegetenv(&errand.arithmetic);
  per_process<ThreadPool>().run(std::move(errand));
}

SideJob::SideJob(std::function<void(const std::atomic<bool>& stopping)> work) {
  const auto done = std::make_shared<std::promise<void>>();
  done_ = done->get_future();
  try {
    run_on_pool([this, work = std::move(work)] { work(stopping_); }, [done] { done->set_value(); });
  } catch (const std::system_error&) {
    done->set_value();
  }
}

SideJob::~SideJob() {
  stopping_ = true;
  if (forks_ == fork_depth()) done_.wait();
}

void stop_idle_threads() {
  per_process<ThreadPool>().stop_idle();
}

}  // namespace tensorlift
