// A pickle's memo: the values that it has numbered, so as to refer to them again.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "pickle/graph.h"

namespace tensorlift::pickle {

// Picklers count upwards, which costs four bytes an entry. Any other numbering costs about ten.
class Memo {
 public:
  std::uint32_t size() const { return size_; }

  // Throws `limit` if the entries are too many.
  void set(std::uint32_t index, NodeId node) {
    check_value_count(size_);
    if (index != counted_.size() || has_strays()) return set_out_of_turn(index, node);
    counted_.push_back(node);
    ++size_;
  }

  // kNone if the entry was never set.
  NodeId get(std::uint32_t index) {
    const NodeId* const entry = index < counted_.size() ? &counted_[index] : find_stray(index);
    return entry == nullptr ? kNone : *entry;
  }

 private:
  using Stray = std::pair<std::uint32_t, NodeId>;

  bool has_strays() const { return !recent_.empty(); }

  void set_out_of_turn(std::uint32_t index, NodeId node);
  NodeId* find_stray(std::uint32_t index);
  void merge_recent();

  std::vector<NodeId> counted_;
  // A map takes 48 bytes an entry, so it only gathers those that are next to be merged.
  std::map<std::uint32_t, NodeId> recent_;
  std::deque<Stray> sorted_;
  std::uint32_t size_ = 0;
};

}  // namespace tensorlift::pickle
