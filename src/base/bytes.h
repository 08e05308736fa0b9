// Little-endian fields, views between text and bytes, and arithmetic on sizes from a file.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <string>
#include <string_view>

#include "base/fail.h"

namespace tensorlift {

static_assert(std::endian::native == std::endian::little, "only little-endian hosts are supported");

// "No index", for the 32-bit indices that link the library's tables.
inline constexpr std::uint32_t kNone = std::numeric_limits<std::uint32_t>::max();

template <class T>
T load_unaligned(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// The little-endian field at `offset`. The caller has checked that `bytes` is long enough.
template <class T>
T field(std::string_view bytes, std::size_t offset) {
  return load_unaligned<T>(&bytes[offset]);
}

inline std::span<std::byte> writable_bytes(std::string& text) {
  return std::as_writable_bytes(std::span(text));
}

inline std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text.data(), text.size()));
}

constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t unit) {
  return value - (value % unit);
}

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return round_down(value + unit - 1, unit);
}

// Sizes stay within int64_t, so that torch can hold them too.
inline constexpr std::uint64_t kMaxSize = std::numeric_limits<std::int64_t>::max();

inline std::uint64_t checked_add(std::uint64_t a, std::uint64_t b) {
  if (a > kMaxSize || b > kMaxSize - a) corrupt("a size or offset overflows: {} + {}", a, b);
  return a + b;
}

inline std::uint64_t checked_multiply(std::uint64_t a, std::uint64_t b) {
  if (((a | b) >> 31) != 0 && a != 0 && b > kMaxSize / a) {
    corrupt("a size or shape overflows: {} * {}", a, b);
  }
  return a * b;
}

}  // namespace tensorlift
