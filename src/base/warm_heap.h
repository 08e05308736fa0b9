// Takes the page faults of many small allocations off the thread that makes them.
#pragma once

#include <cstddef>
#include <optional>

#include "base/thread_pool.h"
#include "platform/memory.h"

namespace tensorlift {

// While it lives, the heap has about `size_bytes` free, which another CPU is bringing into RAM.
// With thousands of small tensors, those faults are otherwise a third of a load. It only saves
// time, and does nothing where it could not.
class WarmHeap {
 public:
  explicit WarmHeap(std::size_t size_bytes);

 private:
  std::optional<HeapRoom> room_;
  std::optional<BackgroundTask> warming_;
};

}  // namespace tensorlift
