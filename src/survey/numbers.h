// Any dtype's elements as doubles, and what is asked of those.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "tensorlift/dtype.h"

namespace tensorlift {

// How many doubles an element makes: two for a complex one, and none for one that is no number.
std::size_t numbers_per_element(DType dtype);

void to_numbers(std::span<const std::byte> elements, DType dtype, std::span<double> out);

// Equal infinities do not differ, and nor do two NaNs. One NaN differs infinitely. With `are_pairs`
// it is the distance between complex numbers.
double largest_difference(std::span<const double> a, std::span<const double> b, bool are_pairs);

// For int64 or uint64, which a double would round.
double largest_difference(std::span<const std::byte> a, std::span<const std::byte> b, DType dtype);

struct NotFinite {
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;
};

void count_not_finite(std::span<const double> numbers, NotFinite& counts);

}  // namespace tensorlift
