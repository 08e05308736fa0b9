#include "transfer/crew.h"

#include <chrono>
#include <system_error>
#include <thread>
#include <vector>

#include "base/fail.h"

namespace tensorlift {

void Crew::run(unsigned count, const std::function<void(unsigned)>& work,
               const std::function<void()>& tick) {
  std::vector<std::thread> threads;
  threads.reserve(count);
  attempt([&] {
    for (unsigned number = 0; number < count; ++number) {
      const std::lock_guard lock(mutex_);
      try {
        threads.emplace_back([this, &work, number] {
          attempt([&] { work(number); });
          const std::lock_guard ending(mutex_);
          --working_;
          changed_.notify_one();
        });
      } catch (const std::system_error& error) {
        if (threads.empty()) fail_system(error.code().value(), "cannot start a thread");
        return;  // Those that started will do all the work.
      }
      ++working_;
    }
  });
  serve(tick);
  for (std::thread& thread : threads) thread.join();
  if (failure_) std::rethrow_exception(failure_);
}

void Crew::serve(const std::function<void()>& tick) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kTickPeriod = std::chrono::milliseconds(50);
  for (auto next_tick = Clock::now() + kTickPeriod;;) {
    std::packaged_task<void()> task;
    {
      std::unique_lock lock(mutex_);
      changed_.wait_until(lock, next_tick, [this] { return working_ == 0 || !tasks_.empty(); });
      if (!tasks_.empty()) {
        task = std::move(tasks_.front());
        tasks_.pop_front();
      } else if (working_ == 0) {
        return;
      }
    }
    if (task.valid()) task();
    if (Clock::now() >= next_tick) {
      if (!stopping()) attempt(tick);
      next_tick = Clock::now() + kTickPeriod;
    }
  }
}

std::future<void> Crew::post(std::function<void()> task) {
  std::packaged_task<void()> guarded([this, task = std::move(task)] {
    if (!stopping()) attempt(task);
  });
  std::future<void> done = guarded.get_future();
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(guarded));
  changed_.notify_one();
  return done;
}

void Crew::attempt(const std::function<void()>& work) noexcept {
  try {
    work();
  } catch (...) {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    stopping_ = true;
  }
}

}  // namespace tensorlift
