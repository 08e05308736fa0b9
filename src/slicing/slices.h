// Parts of a checkpoint's tensors, as a checkpoint of their own. It then takes any route that a
// file takes, and reads about the bytes that it holds.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "manifest/manifest.h"

namespace tensorlift {

// A strided view of the storage of the plain tensor `name`, in that tensor's dtype.
struct Slice {
  std::string name;
  std::uint64_t offset = 0;  // In elements, counted as the tensor's own offset is.
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
};

// A dict of the slices, under their names. Each is packed into a storage of its own, in the order
// in which its elements lie in the file. One that covers a whole storage keeps that one's checksum.
std::shared_ptr<const Manifest> slice_manifest(const std::shared_ptr<const Manifest>& whole,
                                               std::span<const Slice> slices);

}  // namespace tensorlift
