#include "transfer/cast.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "base/bytes.h"
#include "base/dtype_traits.h"

namespace tensorlift {
namespace {

using U8 = std::uint8_t;
using U16 = std::uint16_t;
using U32 = std::uint32_t;

constexpr U32 kSign = 0x80000000;
constexpr U32 kInfinity = 0x7f800000;

U32 bits(float value) {
  return std::bit_cast<U32>(value);
}

float real(U32 value) {
  return std::bit_cast<float>(value);
}

// A choice without a branch, so that the loops below vectorise.
U32 choose(bool condition, U32 yes, U32 no) {
  const U32 mask = 0U - static_cast<U32>(condition);
  return (yes & mask) | (no & ~mask);
}

float from_float16(U16 half) {
  const U32 magnitude = half & 0x7fffU;
  const U32 normal = (magnitude << 13) + ((127U - 15U) << 23);
  const U32 subnormal = bits(static_cast<float>(static_cast<std::int32_t>(magnitude)) * 0x1p-24F);
  const U32 finite = choose(magnitude < 0x0400, subnormal, normal);
  return real((U32{half} << 16 & kSign) | choose(magnitude >= 0x7c00, normal | kInfinity, finite));
}

U16 to_float16(float value) {
  const U32 magnitude = bits(value) & ~kSign;
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so this addition does the rounding.
  const U32 subnormal = bits(real(magnitude) + 0.5F) - bits(0.5F);
  const U32 normal = (magnitude - ((127U - 15U) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const U32 finite = choose(magnitude < bits(0x1p-14F), subnormal, normal);
  const U32 special = choose(magnitude > kInfinity, 0x7e00, 0x7c00);
  return static_cast<U16>((bits(value) & kSign) >> 16 |
                          choose(magnitude >= bits(0x1p16F), special, finite));
}

U16 to_bfloat16(float value) {
  const U32 rounded = (bits(value) + 0x7fff + (bits(value) >> 16 & 1)) >> 16;
  return static_cast<U16>(choose((bits(value) & ~kSign) > kInfinity, 0x7fc0, rounded));
}

// Marks an inexact result in its lowest bit, so that rounding it again, to 16 bits, gives what
// rounding once would have.
float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (std::isnan(value) || double{nearest} == value) return nearest;
  return real((bits(nearest) - (std::abs(double{nearest}) > std::abs(value) ? 1 : 0)) | 1);
}

float decode_float8(U8 code, DType dtype) {
  constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
  const auto scaled = [](int magnitude, int mantissa_bits, int bias) {
    const int exponent = magnitude >> mantissa_bits;
    const int one = 1 << mantissa_bits;
    const int mantissa = (magnitude % one) + (exponent == 0 ? 0 : one);
    return std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
  };
  const int magnitude = code & 0x7f;
  const float sign = code == magnitude ? 1.0F : -1.0F;
  switch (dtype) {
    case DType::float8_e4m3fn: return magnitude == 0x7f ? kNaN : sign * scaled(magnitude, 3, 7);
    case DType::float8_e4m3fnuz: return code == 0x80 ? kNaN : sign * scaled(magnitude, 3, 8);
    case DType::float8_e5m2: return from_float16(static_cast<U16>(code << 8));
    case DType::float8_e5m2fnuz: return code == 0x80 ? kNaN : sign * scaled(magnitude, 2, 16);
    case DType::float8_e5m3fnu: return code == 0xff ? kNaN : scaled(code, 3, 15);
    default: return code == 0xff ? kNaN : std::ldexp(1.0F, code - 127);
  }
}

template <class In, class Out, class Decode, class Encode>
void map_elements(std::span<const std::byte> in, std::byte* out, const Decode& decode,
                  const Encode& encode) {
  const std::byte* const from = in.data();
  const std::size_t count = in.size() / sizeof(In);
  for (std::size_t i = 0; i < count; ++i) {
    const Out value = encode(decode(load_unaligned<In>(from + (i * sizeof(In)))));
    std::memcpy(out + (i * sizeof(Out)), &value, sizeof value);
  }
}

template <class In, class Decode>
void cast_from(std::span<const std::byte> in, std::byte* out, DType to, const Decode& decode) {
  switch (to) {
    case DType::float64:
      return map_elements<In, double>(in, out, decode, [](float value) { return double{value}; });
    case DType::float32:
      return map_elements<In, float>(in, out, decode, [](float value) { return value; });
    case DType::float16:
      return map_elements<In, U16>(in, out, decode, [](float value) { return to_float16(value); });
    default:
      return map_elements<In, U16>(in, out, decode, [](float value) { return to_bfloat16(value); });
  }
}

void cast_elements(std::span<const std::byte> in, DType from, std::byte* out, DType to) {
  switch (from) {
    case DType::float64:
      if (to != DType::float32) return cast_from<double>(in, out, to, round_to_odd);
      return cast_from<double>(in, out, to, [](double value) { return static_cast<float>(value); });
    case DType::float32: return cast_from<float>(in, out, to, [](float value) { return value; });
    case DType::float16:
      return cast_from<U16>(in, out, to, [](U16 value) { return from_float16(value); });
    case DType::bfloat16:
      return cast_from<U16>(in, out, to, [](U16 value) { return real(U32{value} << 16); });
    default: break;
  }
  std::array<float, 256> values{};
  for (std::size_t code = 0; code < values.size(); ++code) {
    values[code] = decode_float8(static_cast<U8>(code), from);
  }
  cast_from<U8>(in, out, to, [&](U8 code) { return values[code]; });
}

bool can_overflow(DType from, DType to) {
  switch (from) {
    case DType::float64: return true;
    case DType::float32: return element_bytes(to) == 2;
    case DType::bfloat16:
    case DType::float8_e5m3fnu:
    case DType::float8_e8m0fnu: return to == DType::float16;
    default: return false;
  }
}

// Half a step above the largest finite value: from there on, the nearest is infinity.
double least_overflowing(DType to) {
  switch (to) {
    case DType::float16: return 0x1.ffep15;
    case DType::bfloat16: return 0x1.ffp127;
    case DType::float32: return 0x1.ffffffp127;
    default: return std::numeric_limits<double>::infinity();
  }
}

// With no early exit, so that it vectorises.
template <class Bits>
bool has_magnitude(const std::byte* values, std::size_t count, Bits magnitude) {
  constexpr Bits kUnsigned = std::numeric_limits<Bits>::max() >> 1;
  Bits found = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const Bits value = load_unaligned<Bits>(values + (i * sizeof(Bits))) & kUnsigned;
    found |= value == magnitude ? std::numeric_limits<Bits>::max() : Bits{0};
  }
  return found != 0;
}

bool has_infinity(const std::byte* values, std::size_t count, DType dtype) {
  if (dtype == DType::float32) return has_magnitude(values, count, kInfinity);
  return has_magnitude<U16>(values, count, dtype == DType::float16 ? 0x7c00 : 0x7f80);
}

template <std::size_t Width>
void reverse_each(std::span<std::byte> bytes) {
  for (std::size_t at = 0; at + Width <= bytes.size(); at += Width) {
    std::reverse(&bytes[at], &bytes[at] + Width);
  }
}

}  // namespace

void swap_bytes(std::span<std::byte> bytes, DType dtype) {
  switch (traits(dtype).swap_bytes) {
    case 2: return reverse_each<2>(bytes);
    case 4: return reverse_each<4>(bytes);
    case 8: return reverse_each<8>(bytes);
    default: return;
  }
}

bool cast(std::span<const std::byte> in, DType from, std::byte* out, DType to) {
  CastFront front;
  if (from == DType::float32 && to == DType::bfloat16) front = cast_front_to_bfloat16(in, out);
  in = in.subspan(front.size_bytes);
  out += front.size_bytes / 2;
  if (!can_overflow(from, to)) {
    cast_elements(in, from, out, to);
    return false;
  }
  // In steps, so that the search finds the results in the first-level cache.
  constexpr std::size_t kStepElements = 4096;
  const std::size_t width = element_bytes(from);
  bool found = front.has_infinity;
  while (in.size() >= width) {
    const std::size_t count = std::min(kStepElements, in.size() / width);
    cast_elements(in.first(count * width), from, out, to);
    found = found || has_infinity(out, count, to);
    in = in.subspan(count * width);
    out += count * element_bytes(to);
  }
  return found;
}

bool overflows(std::span<const std::byte> in, DType from, DType to) {
  const double limit = least_overflowing(to);
  const std::size_t width = element_bytes(from);
  std::array<double, 2048> values{};
  while (in.size() >= width) {
    const auto part = std::span(values).first(std::min(values.size(), in.size() / width));
    if (from == DType::float64) {
      std::memcpy(part.data(), in.data(), part.size_bytes());
    } else {
      cast_elements(in.first(part.size() * width), from, std::as_writable_bytes(part).data(),
                    DType::float64);
    }
    if (std::ranges::any_of(
            part, [limit](double value) { return std::abs(value) >= limit && !std::isinf(value); }))
      return true;
    in = in.subspan(part.size() * width);
  }
  return false;
}

}  // namespace tensorlift
