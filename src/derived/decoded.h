// Values that are stored in blocks, as float32.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "source/extent.h"
#include "tensorlift/dtype.h"

namespace tensorlift {

inline constexpr std::size_t kMostBlockValues = 256;

struct Codec {
  std::size_t block_values;  // At most kMostBlockValues.
  std::size_t block_bytes;   // At most 8 for each value.
  // Takes whole blocks, which it may change. `out` need not be aligned.
  std::function<void(std::span<std::byte> blocks, std::byte* out)> decode;
};

// For plain floating values.
Codec widening(DType dtype, bool big_endian);

// `blocks` holds whole ones, and is not deflated. A read takes only the blocks that it touches.
std::shared_ptr<Source> decode_blocks(const Extent& blocks, Codec codec);

}  // namespace tensorlift
