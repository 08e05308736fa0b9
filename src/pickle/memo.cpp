#include "pickle/memo.h"

#include <algorithm>

namespace tensorlift::pickle {

void Memo::set_out_of_turn(std::uint32_t index, NodeId node) {
  // Python 2's cPickle starts at one.
  if (counted_.empty() && index == 1 && !has_strays()) counted_.assign(2, kNone);
  NodeId* entry = index < counted_.size() ? &counted_[index] : find_stray(index);
  if (entry == nullptr) {
    if (recent_.size() > 1024 + (sorted_.size() / 32)) merge_recent();
    entry = &recent_.emplace(index, kNone).first->second;
  }
  if (*entry == kNone) ++size_;
  *entry = node;
}

NodeId* Memo::find_stray(std::uint32_t index) {
  if (const auto found = recent_.find(index); found != recent_.end()) return &found->second;
  if (sorted_.empty() || index > sorted_.back().first) return nullptr;
  const auto found = std::ranges::lower_bound(sorted_, index, {}, &Stray::first);
  return found->first == index ? &found->second : nullptr;
}

// From the back, which needs no second copy.
void Memo::merge_recent() {
  std::size_t unmoved = sorted_.size();
  sorted_.resize(unmoved + recent_.size());
  auto place = sorted_.end();
  for (auto stray = recent_.rbegin(); stray != recent_.rend(); ++stray) {
    while (unmoved > 0 && sorted_[unmoved - 1].first > stray->first) *--place = sorted_[--unmoved];
    *--place = *stray;
  }
  recent_.clear();
}

}  // namespace tensorlift::pickle
