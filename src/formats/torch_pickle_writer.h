// Writes part of a manifest's graph as the pickle of torch's zip format. Nothing in it is run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "placement/layout.h"
#include "placement/selection.h"

namespace tensorlift {

// A value of the graph; or, without one, a new dict of named values.
struct PickleRoot {
  NodeId node = kNone;
  std::vector<std::pair<std::string, NodeId>> items{};
};

// The selection holds all that the root needs. Block `i` of its layout is the storage "i".
std::string write_torch_pickle(const Manifest& manifest, const PickleRoot& root,
                               const Selection& selection, const Layout& layout);

}  // namespace tensorlift
