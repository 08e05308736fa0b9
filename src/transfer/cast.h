// Byte swaps and casts of raw elements. No pointer needs to be aligned.
#pragma once

#include <cstddef>
#include <span>

#include "tensorlift/dtype.h"

namespace tensorlift {

void swap_bytes(std::span<std::byte> bytes, DType dtype);

// Casts every whole element of `in` to the nearest value, with ties to even.
// Requires is_cast_source(from) and is_cast_target(to). Returns false if no value can have
// overflowed, which costs next to nothing to tell; otherwise `overflows` has the answer.
bool cast(std::span<const std::byte> in, DType from, std::byte* out, DType to);

// Whether that cast makes a finite element of `in` infinite.
bool overflows(std::span<const std::byte> in, DType from, DType to);

struct CastFront {
  std::size_t size_bytes = 0;  // Of the input.
  bool has_infinity = false;   // In the output.
};

// Casts as much of the front of `in`, which is float32, as this processor's widest vectors take.
CastFront cast_front_to_bfloat16(std::span<const std::byte> in, std::byte* out);

}  // namespace tensorlift
