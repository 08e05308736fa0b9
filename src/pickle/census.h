// Counts what a pickle would add to a graph, in a byte for each node.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "pickle/graph.h"

namespace tensorlift::pickle {

// Stands in for a Graph while a pickle is read, and throws `limit` where that would.
class Census {
 public:
  // `before` is what the graph held when the pickle began.
  explicit Census(Graph::Counts before) : counts_(before) {}

  Kind kind(NodeId node) const { return kinds_[node]; }

  NodeId add_value(Kind kind, std::int64_t /*value*/ = 0) { return push(kind, 0); }

  NodeId add_text(Kind kind, std::string_view /*text*/) { return push(kind, 0); }

  NodeId add_node(Kind kind, std::span<const NodeId> operands) {
    return push(kind, operands.size());
  }

  NodeId add_edit(Kind kind, NodeId /*target*/, std::span<const NodeId> operands) {
    return push(kind, operands.size() + 1);
  }

  void discard(NodeId /*node*/) { check_value_count(counts_.discarded++); }

 private:
  NodeId push(Kind kind, std::size_t operands) {
    counts_.operands += operands;
    check_graph_size(counts_.nodes++, counts_.operands);
    kinds_.push_back(kind);
    return static_cast<NodeId>(kinds_.size() - 1);
  }

  Graph::Counts counts_;
  std::vector<Kind> kinds_;
};

}  // namespace tensorlift::pickle
