// The values of a checkpoint that are not tensors, as far as they can be shown without running it.
#pragma once

#include <vector>

#include "manifest/manifest.h"
#include "output.h"

namespace tensorlift::cli {

// By name, the outermost values that hold no tensor, among the `matched` entries of the index.
Json::object_t plain_values(const Manifest& manifest, const std::vector<bool>& matched);

}  // namespace tensorlift::cli
