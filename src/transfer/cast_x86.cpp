// The commonest cast, in AVX2. The compiler's own vectors may assume only SSE2.
#include <immintrin.h>

#include "transfer/cast.h"

namespace tensorlift {
namespace {

constexpr std::size_t kWideBytes = 2 * sizeof(__m256);

[[gnu::target("avx2")]] __m256i round_to_bfloat16(const std::byte* in) {
  const __m256 values = _mm256_loadu_ps(reinterpret_cast<const float*>(in));
  const __m256i whole = _mm256_castps_si256(values);
  const __m256i odd = _mm256_srli_epi32(whole, 16) & _mm256_set1_epi32(1);
  const __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(whole, _mm256_set1_epi32(0x7fff)), odd);
  return _mm256_blendv_epi8(_mm256_srli_epi32(rounded, 16), _mm256_set1_epi32(0x7fc0),
                            _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q)));
}

// Returns whether any result is infinite.
[[gnu::target("avx2")]] bool all_to_bfloat16(std::span<const std::byte> in, std::byte* out) {
  __m256i infinite = _mm256_setzero_si256();
  for (std::size_t at = 0; at < in.size(); at += kWideBytes) {
    const __m256i packed = _mm256_packus_epi32(round_to_bfloat16(&in[at]),
                                               round_to_bfloat16(&in[at + sizeof(__m256)]));
    // Packing works within each half of a register, and so interleaves its two operands.
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + (at / 2)),
                        _mm256_permute4x64_epi64(packed, 0xd8));
    infinite |= _mm256_cmpeq_epi16(packed & _mm256_set1_epi16(0x7fff), _mm256_set1_epi16(0x7f80));
  }
  return _mm256_movemask_epi8(infinite) != 0;
}

}  // namespace

CastFront cast_front_to_bfloat16(std::span<const std::byte> in, std::byte* out) {
  if (!__builtin_cpu_supports("avx2")) return {};
  const std::size_t size_bytes = in.size() - (in.size() % kWideBytes);
  return {size_bytes, all_to_bfloat16(in.first(size_bytes), out)};
}

}  // namespace tensorlift
