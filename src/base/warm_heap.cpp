#include "base/warm_heap.h"
#include "platform/memory.h"
#include "platform/threads.h"

#include <algorithm>

namespace tensorlift {

WarmHeap::WarmHeap(std::size_t size_bytes) {
  constexpr std::size_t kLeastBytes = std::size_t{4} << 20;
  // Short, because each step holds up any thread that maps memory meanwhile.
  static constexpr std::size_t kStepBytes = std::size_t{256} << 10;
  if (size_bytes < kLeastBytes || usable_cpus() < 2) return;
  const std::span<std::byte> fresh = room_.emplace(size_bytes).fresh_pages();
  if (fresh.empty()) return;
  warming_.emplace([fresh](const std::atomic<bool>& stopping) {
    for (std::size_t done = 0; done < fresh.size() && !stopping; done += kStepBytes) {
      fault_in(fresh.subspan(done, std::min(kStepBytes, fresh.size() - done)));
    }
  });
}

}  // namespace tensorlift
