// What a conversion takes from its source.
#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "formats/torch_pickle_writer.h"
#include "manifest/arrays.h"
#include "manifest/index.h"

namespace tensorlift {

struct Output {
  Array array;  // With its new name and dtype.
  std::uint32_t tensor;
  TensorInfo info;
  NodeId node;
};

// Borrows its arguments.
class Choice {
 public:
  Choice(const Manifest& manifest, const ConvertOptions& options);

  // With `are_plain`, it throws for a tensor that is not; otherwise it leaves those out.
  std::vector<Output> tensors(bool are_plain) const;

  // All that is chosen, in its containers, and what that needs.
  std::pair<PickleRoot, Selection> whole() const;

  // The names of what a flat dict of the chosen tensors lacks, but for what is dropped on purpose.
  // With `counts_others`, that includes all outside the key.
  std::vector<std::string> lost_by_flattening(bool counts_others) const;

 private:
  std::string new_name(const Entry& entry) const;
  std::unordered_set<std::uint32_t> dropped_operands() const;

  const Manifest& manifest_;
  const ConvertOptions& options_;
  const std::deque<Entry>& entries_;
  std::vector<bool> matched_;  // By the key.
  std::vector<bool> dropped_;
};

}  // namespace tensorlift
