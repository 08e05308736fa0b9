// A whole load for C++ callers: select, place, open devices, allocate, transfer.
#pragma once

#include "manifest/index.h"
#include "tensorlift/checkpoint.h"

namespace tensorlift {

// Requires an entry with a dense tensor.
TensorInfo describe_tensor(const Manifest& manifest, const Entry& entry);

Weights load_weights(const Manifest& manifest, const LoadOptions& options);

}  // namespace tensorlift
