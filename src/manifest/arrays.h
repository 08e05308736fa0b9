// Contiguous tensors that no pickle describes: those of a safetensors file, or of memory.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "manifest/manifest.h"

namespace tensorlift {

struct Array {
  std::string name;
  DType dtype;
  std::vector<std::int64_t> shape;

  std::uint64_t size_bytes() const;
};

// Adds the array, with a storage of its own at `extent`, and returns its node.
NodeId add_array(Manifest& manifest, const Array& array, const Extent& extent);

// The same with other strides.
NodeId add_array(Manifest& manifest, const Array& array, std::span<const std::int64_t> strides,
                 const Extent& extent);

// Makes the root a dict of `items`, which alternate between keys and values.
void set_root_dict(Manifest& manifest, std::span<const NodeId> items);

}  // namespace tensorlift
