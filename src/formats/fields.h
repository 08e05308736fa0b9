// Looks values up in a pickle that describes a checkpoint, as distributed ones do.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "derived/assembled.h"
#include "pickle/graph.h"

namespace tensorlift {

// Each method throws `corrupt` for a value of another kind. A pickle can name one large value many
// times over, so the items that are looked at are limited by the size of the graph.
class Fields {
 public:
  using NodeId = pickle::NodeId;

  explicit Fields(const pickle::Graph& graph) : graph_(graph) {}

  // None for kNone.
  std::vector<pickle::Item> items(NodeId container);

  // An item of a dict, or an attribute of an object. kNone if it is absent or None.
  NodeId find(NodeId owner, std::string_view name);

  NodeId get(NodeId owner, std::string_view name);

  std::string text(NodeId node);
  std::uint64_t count(NodeId owner, std::string_view name);

  // A torch.Size, a tuple or a list, of counts.
  Dimensions dimensions(NodeId node);

 private:
  void spend(std::uint64_t steps);

  const pickle::Graph& graph_;
  std::uint64_t steps_ = 0;
};

}  // namespace tensorlift
