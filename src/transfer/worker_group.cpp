#include "transfer/worker_group.h"

#include <chrono>
#include <system_error>

#include "base/thread_pool.h"

namespace tensorlift {
namespace {

// Up to this size a transfer is over before a thread would have woken.
constexpr std::uint64_t kInlineBytes = std::uint64_t{1} << 20;

thread_local const WorkerGroup* group_of_this_thread = nullptr;

}  // namespace

WorkerGroup::WorkerGroup(const Sizing& sizing, std::uint64_t total_bytes)
    : sizing_(sizing),
      budget_(sizing.staging_bytes),
      is_threaded_(sizing.workers > 1 || total_bytes > kInlineBytes) {}

void WorkerGroup::run(const std::function<void(unsigned)>& work,
                      const std::function<void()>& tick) {
  if (!is_threaded_) return work(0);
  bool has_started = true;
  attempt([&] { has_started = start(work); });
  if (!has_started) {
    is_threaded_ = false;
    return work(0);
  }
  serve(tick);
  if (failure_) std::rethrow_exception(failure_);
}

void WorkerGroup::keep_slots_for(Device& device) {
  if (!device.caps().host_addressable) budget_.preallocate(device, sizing_);
}

bool WorkerGroup::start(const std::function<void(unsigned)>& work) {
  const auto leave = [this] {
    const std::lock_guard lock(mutex_);
    if (--working_ == 0) changed_.notify_one();
  };
  const auto run_one = [this, &work](unsigned number) {
    group_of_this_thread = this;
    attempt([&] { work(number); });
    group_of_this_thread = nullptr;
  };
  for (unsigned number = 0; number < sizing_.workers; ++number) {
    const std::lock_guard lock(mutex_);
    try {
      run_on_pool([run_one, number] { run_one(number); }, leave);
    } catch (const std::system_error&) {
      return number != 0;  // Those that started will do all the work.
    }
    ++working_;
  }
  return true;
}

void WorkerGroup::serve(const std::function<void()>& tick) {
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

std::future<void> WorkerGroup::post(std::function<void()> task) {
  std::packaged_task<void()> packaged(std::move(task));
  std::future<void> done = packaged.get_future();
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(packaged));
  changed_.notify_one();
  return done;
}

bool WorkerGroup::is_this_thread_stopping() {
  return group_of_this_thread != nullptr && group_of_this_thread->stopping();
}

void WorkerGroup::attempt(const std::function<void()>& work) noexcept {
  try {
    work();
  } catch (...) {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    stopping_ = true;
  }
}

}  // namespace tensorlift
