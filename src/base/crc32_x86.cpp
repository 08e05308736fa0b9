// CRC-32 by 256-bit carry-less multiplication, which Debian 12's libdeflate predates. It only folds
// the data down to one stride with the same remainder; libdeflate does the rest.
#include <immintrin.h>
#include <libdeflate.h>

#include "base/crc32.h"

namespace tensorlift {
namespace {

constexpr std::size_t kLanes = 8;
constexpr std::size_t kStrideBytes = kLanes * sizeof(__m256i);

// x^exponent modulo the polynomial, with its bits in the CRC's reversed order, and shifted by the
// one bit that multiplying reversed operands loses.
consteval long long reversed_power(std::size_t exponent) {
  std::uint32_t value = 0x80000000;
  for (; exponent > 0; --exponent) value = (value >> 1) ^ ((value & 1) != 0 ? 0xedb88320 : 0);
  return static_cast<long long>(value) << 1;
}

// `bytes` are whole strides.
[[gnu::target("avx2,vpclmulqdq")]] std::uint32_t fold(std::uint32_t crc,
                                                      std::span<const std::byte> bytes) {
  constexpr long long kLow = reversed_power((8 * kStrideBytes) + 32);
  constexpr long long kHigh = reversed_power((8 * kStrideBytes) - 32);
  const __m256i factors = _mm256_set_epi64x(kHigh, kLow, kHigh, kLow);
  const auto* next = reinterpret_cast<const __m256i*>(bytes.data());
  const __m256i* const end = next + (bytes.size() / sizeof(__m256i));
  __m256i lanes[kLanes];  // NOLINT(*-avoid-c-arrays): std::array would drop the type's attributes.
  for (__m256i& lane : lanes) lane = _mm256_loadu_si256(next++);
  lanes[0] ^= _mm256_set_epi64x(0, 0, 0, ~crc);
  while (next != end) {
#pragma GCC unroll 8
    for (__m256i& lane : lanes) {
      lane = _mm256_clmulepi64_epi128(lane, factors, 0x00) ^
             _mm256_clmulepi64_epi128(lane, factors, 0x11) ^ _mm256_loadu_si256(next++);
    }
  }
  return libdeflate_crc32(0xffffffff, &lanes, sizeof lanes);  // It inverts this to a zero.
}

}  // namespace

std::uint32_t crc32_update(std::uint32_t crc, std::span<const std::byte> bytes) {
  static const bool kIsWide =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq");
  if (kIsWide && bytes.size() >= 2 * kStrideBytes) {
    const std::size_t whole_bytes = bytes.size() - (bytes.size() % kStrideBytes);
    crc = fold(crc, bytes.first(whole_bytes));
    bytes = bytes.subspan(whole_bytes);
  }
  // libdeflate takes a null pointer as a request for the initial value.
  return bytes.empty() ? crc : libdeflate_crc32(crc, bytes.data(), bytes.size());
}

}  // namespace tensorlift
