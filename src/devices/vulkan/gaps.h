// The unused parts of a block of memory.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>

namespace tensorlift::vulkan {

// Neighbouring gaps merge.
class Gaps {
 public:
  explicit Gaps(std::uint64_t size_bytes) { insert(0, size_bytes); }

  std::uint64_t largest_bytes() const { return by_size_.empty() ? 0 : by_size_.rbegin()->first; }

  // Takes from the smallest gap that fits, and returns the offset. There must be one.
  std::uint64_t take(std::uint64_t size_bytes) {
    const auto [gap_bytes, offset] = *by_size_.lower_bound({size_bytes, 0});
    if (gap_bytes > size_bytes) insert(offset + size_bytes, gap_bytes - size_bytes);
    erase(by_offset_.find(offset));
    return offset;
  }

  void put(std::uint64_t offset, std::uint64_t size_bytes) {
    if (const auto next = by_offset_.find(offset + size_bytes); next != by_offset_.end()) {
      size_bytes += next->second;
      erase(next);
    }
    if (auto before = by_offset_.lower_bound(offset); before != by_offset_.begin()) {
      --before;
      if (before->first + before->second == offset) {
        offset = before->first;
        size_bytes += before->second;
        erase(before);
      }
    }
    insert(offset, size_bytes);
  }

 private:
  using ByOffset = std::map<std::uint64_t, std::uint64_t>;

  void insert(std::uint64_t offset, std::uint64_t size_bytes) {
    by_offset_.emplace(offset, size_bytes);
    by_size_.emplace(size_bytes, offset);
  }

  void erase(ByOffset::iterator gap) {
    by_size_.erase({gap->second, gap->first});
    by_offset_.erase(gap);
  }

  ByOffset by_offset_;
  std::set<std::pair<std::uint64_t, std::uint64_t>> by_size_;
};

}  // namespace tensorlift::vulkan
