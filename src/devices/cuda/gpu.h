// One GPU's primary context, with the streams and events that transfers reuse.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "devices/cuda/driver.h"

namespace tensorlift::cuda {

// Each throws `unavailable`.
void check_available(Result result);
int count_gpus();

// Any thread may call any method.
class Gpu {
 public:
  // All who open a GPU share one object while it lives.
  static std::shared_ptr<Gpu> open(int index);

  explicit Gpu(int index);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  const std::string& name() const { return name_; }

  // Whether the program has destroyed all that was made here, as cudaDeviceReset does. A driver
  // before 12.0 cannot say.
  bool was_reset() const;

  void check(Result result, std::string_view action) const;

  // Runs `work` with the context current, then gives the thread its own back.
  template <class Work>
  void enter(const Work& work) const {
    check(api.context_push(context_), "enter its context");
    Context left = nullptr;
    try {
      work();
    } catch (...) {
      api.context_pop(&left);
      throw;
    }
    check(api.context_pop(&left), "leave its context");
  }

  // The same for clean-up, which can report nothing, and so goes on whatever fails.
  template <class Work>
  void clean_up(const Work& work) const noexcept {
    if (was_reset()) return;
    const bool entered = api.context_push(context_) == kSuccess;
    work();
    Context left = nullptr;
    if (entered) api.context_pop(&left);
  }

  // Call these inside `enter`. What they give is the caller's alone until it is given back.
  Stream take_stream();
  Event take_event();

  void give_back(Stream stream);
  void give_back(Event event);

  const Driver& api = driver();

 private:
  std::string name_;
  Ordinal ordinal_ = 0;
  Context context_ = nullptr;
  unsigned long long context_id_ = 0;
  bool has_context_id_ = false;
  std::mutex mutex_;
  std::vector<Stream> streams_;
  std::vector<Event> events_;
};

}  // namespace tensorlift::cuda
