// Tells a pickled nn.Module's state from the other tensors that it holds.
#pragma once

#include <vector>

#include "manifest/index.h"

namespace tensorlift {

// For each entry of the index: whether a state dict would have no key for it. That goes for a
// pickled module's plain attributes and non-persistent buffers, and for what lies inside a tensor.
std::vector<bool> outside_state_dicts(const Manifest& manifest);

}  // namespace tensorlift
