// Puts flattened values back into their dicts and lists.
#pragma once

#include <deque>
#include <map>
#include <span>
#include <vector>

#include "formats/dcp/metadata.h"
#include "pickle/graph.h"

namespace tensorlift::dcp {

class Nesting {
 public:
  explicit Nesting(pickle::Graph& graph);

  // Throws `corrupt` if the path, which is not empty, collides with an earlier one.
  void add(std::span<const Step> path, pickle::NodeId value);

  // Fills the containers, and returns the outermost, a dict. A list has None in its gaps.
  pickle::NodeId finish();

 private:
  struct Branch {
    pickle::NodeId node;
    bool is_leaf = false;
    std::map<Step, Branch*> children{};
    std::vector<const Step*> order{};
  };

  pickle::Graph& graph_;
  std::deque<Branch> branches_;
};

}  // namespace tensorlift::dcp
