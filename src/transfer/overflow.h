// Finds the tensors in which a cast has turned a finite value into an infinite one.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "placement/layout.h"

namespace tensorlift {

// For the workers of one transfer. It borrows the manifest.
class OverflowLog {
 public:
  explicit OverflowLog(const Manifest& manifest) : manifest_(manifest) {}

  // For `bytes` of the file, at `block_offset`, whose cast has given an infinity.
  void examine(const Block& block, std::uint64_t block_offset, std::span<const std::byte> bytes);

  // The rest is for after the transfer.
  bool empty() const { return found_.empty(); }

  // A block can hold tensors that were not selected, or that another block holds uncast. This
  // leaves those out.
  std::vector<std::string> names(const Selection& selection, const Layout& layout) const;

 private:
  std::vector<std::uint32_t> unfound_tensors(const Block& block);

  const Manifest& manifest_;
  std::mutex mutex_;
  std::multimap<std::uint32_t, std::uint32_t> tensors_by_storage_;  // Filled on first use.
  std::set<std::uint32_t> found_;
};

// What to tell the user of these tensors, which were cast to `dtype`.
std::string overflow_warning(const std::vector<std::string>& names, std::string_view dtype);

}  // namespace tensorlift
