// Decides what to allocate. As a rule each storage becomes one block. It becomes several when its
// tensors go to different devices, or are cast differently.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "placement/destinations.h"

namespace tensorlift {

// A range of a storage, bound for one buffer.
struct Block {
  std::uint32_t storage = kNone;
  std::uint32_t device = kNone;  // In Destinations::devices.
  DType saved = DType::uint8;    // How its bytes are swapped and cast.
  DType dtype = DType::uint8;    // In the buffer.
  std::uint64_t offset_bytes = 0;
  std::uint64_t size_bytes = 0;       // In the storage.
  std::uint32_t sole_tensor = kNone;  // Its only user, if that uses each element exactly once.

  bool is_cast() const { return saved != dtype; }

  // What `bytes` of the storage become in the buffer.
  std::uint64_t converted(std::uint64_t bytes) const {
    return is_cast() ? bytes / element_bytes(saved) * element_bytes(dtype) : bytes;
  }

  std::uint64_t buffer_bytes() const { return converted(size_bytes); }
};

struct DeviceTraits {
  bool typed = false;          // Its memory cannot be viewed as another dtype.
  bool holds_sparse = true;    // If not, sparse tensors go to the CPU.
  std::vector<DType> lacks{};  // What a cast would leave in one of these becomes float32.
};

struct LayoutOptions {
  std::optional<DType> cast{};
  bool unshared = false;  // Each reference gets a block of its own, of just the bytes it uses.
  std::vector<DeviceTraits> traits{};  // For each destination; the rest have the defaults.
  bool casts_all = false;  // Step counts and scales too, as for a destination that has its dtype.
};

struct Layout {
  std::vector<Block> blocks;                // In order of first use.
  std::vector<std::uint32_t> of_reference;  // In the order of Selection::references.
};

Layout lay_out(const Manifest& manifest, const Selection& selection,
               const Destinations& destinations, const LayoutOptions& options);

// The block, for device 0, that an unshared layout gives a tensor which is one run of elements in
// row-major order, and of which the file says nothing more. Empty for any other tensor.
std::optional<Block> block_of_plain_tensor(const Manifest& manifest, std::uint32_t tensor,
                                           std::optional<DType> cast);

}  // namespace tensorlift
