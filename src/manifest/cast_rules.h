// Which floating tensors mean something that a cast would destroy.
#pragma once

#include <vector>

#include "manifest/index.h"

namespace tensorlift {

// An optimizer's count of its steps. Requires an entry with a dense tensor.
bool is_step_count(const Manifest& manifest, const Entry& entry);

// For each dense tensor, whether it is a step count or a scale of quantized weights.
std::vector<bool> find_counts_and_scales(const Manifest& manifest);

}  // namespace tensorlift
