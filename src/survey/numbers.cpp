#include "survey/numbers.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/bytes.h"
#include "base/dtype_traits.h"
#include "transfer/cast.h"

namespace tensorlift {
namespace {

DType part_of_complex(DType dtype) {
  switch (dtype) {
    case DType::complex128: return DType::float64;
    case DType::complex64: return DType::float32;
    case DType::complex32: return DType::float16;
    case DType::bcomplex32: return DType::bfloat16;
    default: return dtype;
  }
}

template <class T>
void widen_integers(std::span<const std::byte> elements, std::span<double> out) {
  for (std::size_t i = 0; i < out.size(); ++i) {
    out[i] = static_cast<double>(load_unaligned<T>(&elements[i * sizeof(T)]));
  }
}

double gap_between(double a, double b) {
  const double gap = std::abs(a - b);
  if (!std::isnan(gap)) return gap;
  return std::isnan(a) == std::isnan(b) ? 0 : std::numeric_limits<double>::infinity();
}

}  // namespace

std::size_t numbers_per_element(DType dtype) {
  if (part_of_complex(dtype) != dtype) return 2;
  return is_cast_source(dtype) || (dtype >= DType::int64 && dtype <= DType::boolean) ? 1 : 0;
}

void to_numbers(std::span<const std::byte> elements, DType dtype, std::span<double> out) {
  switch (dtype) {
    case DType::int64: return widen_integers<std::int64_t>(elements, out);
    case DType::int32: return widen_integers<std::int32_t>(elements, out);
    case DType::int16: return widen_integers<std::int16_t>(elements, out);
    case DType::int8: return widen_integers<std::int8_t>(elements, out);
    case DType::uint64: return widen_integers<std::uint64_t>(elements, out);
    case DType::uint32: return widen_integers<std::uint32_t>(elements, out);
    case DType::uint16: return widen_integers<std::uint16_t>(elements, out);
    case DType::uint8:
    case DType::boolean: return widen_integers<std::uint8_t>(elements, out);
    default:
      cast(elements, part_of_complex(dtype), std::as_writable_bytes(out).data(), DType::float64);
  }
}

double largest_difference(std::span<const double> a, std::span<const double> b, bool are_pairs) {
  double largest = 0;
  for (std::size_t i = 0; i < a.size(); i += are_pairs ? 2 : 1) {
    const double gap = gap_between(a[i], b[i]);
    largest = std::max(largest, are_pairs ? std::hypot(gap, gap_between(a[i + 1], b[i + 1])) : gap);
  }
  return largest;
}

double largest_difference(std::span<const std::byte> a, std::span<const std::byte> b, DType dtype) {
  const std::uint64_t sign = dtype == DType::int64 ? std::uint64_t{1} << 63 : 0;
  std::uint64_t largest = 0;
  for (std::size_t at = 0; at < a.size(); at += sizeof largest) {
    const std::uint64_t x = load_unaligned<std::uint64_t>(&a[at]) ^ sign;
    const std::uint64_t y = load_unaligned<std::uint64_t>(&b[at]) ^ sign;
    largest = std::max(largest, x > y ? x - y : y - x);
  }
  return static_cast<double>(largest);
}

void count_not_finite(std::span<const double> numbers, NotFinite& counts) {
  for (const double number : numbers) {
    if (std::isfinite(number)) continue;
    ++(std::isnan(number) ? counts.nans : counts.infinities);
  }
}

}  // namespace tensorlift
