// Names for the values in a checkpoint: the keys, indices and attributes that lead to each, joined
// by dots. A pickled module's tensors get the names that its state_dict() would give them.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <memory_resource>
#include <string>
#include <string_view>
#include <unordered_map>

#include "manifest/manifest.h"

namespace tensorlift {

struct Entry {
  std::string name;
  NodeId node = kNone;
  std::uint32_t parent = kNone;
  std::uint32_t operand_id = kNone;  // Its place in a dict that a selection may thin out.
  std::uint32_t dense = kNone;       // Where its values lie, if in one dense tensor.
  bool is_tensor = false;
  bool is_part = false;      // Of a sparse, nested or quantized tensor.
  bool is_prunable = false;  // A dict that only dicts lead to.
};

struct Index {
  std::deque<Entry> entries;  // In the file's order. A parent comes before its children.
  std::pmr::monotonic_buffer_resource nodes;
  // By name; each has its own.
  std::pmr::unordered_map<std::string_view, std::uint32_t> tensors{&nodes};

  // Throws `invalid_argument` if there is none.
  const Entry& tensor(std::string_view name) const;
};

// A value that holds no others. It has an entry only in a prunable dict.
bool is_scalar(const pickle::Graph& graph, NodeId node);

std::shared_ptr<const Index> build_index(const Manifest& manifest);

// What an error calls a storage: `tensor "name"` if one uses it.
std::string describe_storage(const Manifest& manifest, std::uint32_t storage);

// Calls `visit` with `name`, then with each dotted prefix of it, longest first, down to the empty
// one. Stops, and returns true, when `visit` does.
template <class Visit>
bool any_prefix(std::string_view name, const Visit& visit) {
  while (!visit(name)) {
    if (name.empty()) return false;
    const std::size_t dot = name.rfind('.');
    name = name.substr(0, dot == std::string_view::npos ? 0 : dot);
  }
  return true;
}

}  // namespace tensorlift
