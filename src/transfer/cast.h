// Byte swaps and casts of raw elements. No pointer needs to be aligned.
#pragma once

#include <cstddef>
#include <span>

#include "tensorlift/dtype.h"

namespace tensorlift {

void swap_bytes(std::span<std::byte> bytes, DType dtype);

// Casts every whole element of `in` to the nearest value, with ties to even.
// Requires is_cast_source(from) and is_cast_target(to).
void cast(std::span<const std::byte> in, DType from, std::byte* out, DType to);

// Casts as much of the front of `in`, which is float32, as this processor's widest vectors take.
// Returns how many of its bytes that was.
std::size_t cast_front_to_bfloat16(std::span<const std::byte> in, std::byte* out);

}  // namespace tensorlift
