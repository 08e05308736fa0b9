// Bounds what rebuilding a pickle's objects can cost.
//
// A pickle can name one value many times at two bytes each. Hashing a tuple walks all that it
// holds, recursively and without a guard, and a call may copy its arguments; so a short pickle
// could overflow Python's stack or keep it busy for ever.
#pragma once

#include <cstdint>
#include <vector>

#include "pickle/graph.h"

namespace tensorlift::pickle {

class CostMeter {
 public:
  explicit CostMeter(const Graph& graph) : graph_(graph), first_(graph.size()) {
    if (first_ == 0) costs_.reserve(graph.capacity());
  }

  // Accounts for the nodes added since the last call. Throws `limit`.
  void charge(std::uint64_t pickle_bytes) {
    while (first_ + costs_.size() < graph_.size()) charge_next(pickle_bytes);
  }

 private:
  struct Cost {
    std::uint32_t values = 1;  // Visited by hashing or copying it, at most.
    std::uint32_t tuple_depth = 0;
  };

  void charge_next(std::uint64_t pickle_bytes);
  std::uint64_t hash_cost(NodeId node) const;
  std::uint64_t copy_cost(NodeId node) const;

  const Graph& graph_;
  NodeId first_;
  std::vector<Cost> costs_;
  std::uint64_t spent_ = 0;
};

}  // namespace tensorlift::pickle
