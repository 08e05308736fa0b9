// Recognises the calls by which torch pickles its tensors.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "manifest/manifest.h"

namespace tensorlift {

struct Rebuild {
  std::string_view function;  // Without the "_rebuild_" prefix.
  std::span<const NodeId> arguments;
  NodeId state = kNone;  // The attributes that a subclass or a parameter was saved with.
  bool wrapped = false;  // In _rebuild_from_type.
};

std::optional<Rebuild> rebuild_at(const pickle::Graph& graph, NodeId node);

// A dense tensor that belongs to another tensor.
struct Part {
  std::string_view name;
  NodeId node;
  Role role;
};

// A node that gives a tensor of any kind.
struct TensorValue {
  std::uint32_t dense = kNone;  // Its own values, unless they lie in its parts or in the pickle.
  std::vector<Part> parts;
  NodeId state = kNone;
  NodeId node = kNone;  // What makes it, inside any parameter.
};

std::optional<TensorValue> tensor_at(const Manifest& manifest, NodeId node);

}  // namespace tensorlift
