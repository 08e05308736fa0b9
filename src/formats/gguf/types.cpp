// The loops have fixed lengths and no branches, so that the compiler makes vectors of them. Every
// product is exact in float32, so the results do not depend on whether it fuses a multiply-add.
#include "formats/gguf/types.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/bytes.h"

namespace tensorlift::gguf {
namespace {

using Byte = std::uint8_t;

template <std::size_t Count>
using Codes = std::array<std::int8_t, Count>;

float half_at(const Byte* bytes) {
  const std::uint32_t bits = load_unaligned<std::uint16_t>(bytes);
  const std::uint32_t rest = bits & 0x7fff;
  float size = static_cast<float>(rest) * 0x1p-24F;  // Right for a subnormal.
  if (rest >= 0x400)
    size = std::bit_cast<float>((rest << 13) + ((rest >= 0x7c00 ? 224U : 112U) << 23));
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(size) | ((bits & 0x8000) << 16));
}

// Takes a field of `Bits` from each of `Count` bytes, then the next field from each, and so on.
// Each lands `Shift` bits up in its code.
template <unsigned Bits, std::size_t Count, unsigned Shift = 0>
void add_fields(const Byte* __restrict bytes, std::int8_t* __restrict codes) {
  for (unsigned field = 0; field < 8 / Bits; ++field, codes += Count) {
#pragma GCC unroll 1
    for (std::size_t i = 0; i < Count; ++i) {
      const unsigned value = (bytes[i] >> (field * Bits)) & ((1U << Bits) - 1);
      codes[i] = static_cast<std::int8_t>(static_cast<Byte>(codes[i]) | (value << Shift));
    }
  }
}

template <std::size_t Count>
void scale(const std::int8_t* __restrict codes, int zero, float step, float* __restrict out) {
#pragma GCC unroll 1
  for (std::size_t i = 0; i < Count; ++i) out[i] = step * static_cast<float>(codes[i] - zero);
}

template <std::size_t Count>
void scale_and_add(const std::int8_t* __restrict codes, float step, float least,
                   float* __restrict out) {
#pragma GCC unroll 1
  for (std::size_t i = 0; i < Count; ++i) out[i] = (step * static_cast<float>(codes[i])) + least;
}

Codes<32> nibbles(const Byte* bytes) {
  Codes<32> codes{};
  add_fields<4, 16>(bytes, codes.data());
  return codes;
}

// Each byte's eight bits, as the fifth bits of eight codes.
constexpr auto kFifthBits = [] {
  std::array<std::uint64_t, 256> table{};
  for (std::size_t byte = 0; byte < table.size(); ++byte) {
    for (unsigned bit = 0; bit < 8; ++bit)
      table.at(byte) |= (std::uint64_t{byte >> bit} & 1) << ((8 * bit) + 4);
  }
  return table;
}();

Codes<32> five_bits(const Byte* high, const Byte* low) {
  auto words = std::bit_cast<std::array<std::uint64_t, 4>>(nibbles(low));
  for (std::size_t i = 0; i < words.size(); ++i) words.at(i) |= kFifthBits.at(high[i]);
  return std::bit_cast<Codes<32>>(words);
}

Codes<32> looked_up(const Byte* bytes, const Codes<16>& levels) {
  Codes<32> codes{};
  for (std::size_t i = 0; i < 16; ++i) {
    codes.at(i) = levels.at(bytes[i] & 15);
    codes.at(i + 16) = levels.at(bytes[i] >> 4);
  }
  return codes;
}

constexpr Codes<16> kUnevenLevels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                     1,    13,   25,  38,  53,  69,  89,  113};
constexpr Codes<16> kDoubledFloat4 = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

void q4_0(const Byte* block, float* out) {
  scale<32>(nibbles(block + 2).data(), 8, half_at(block), out);
}

void q4_1(const Byte* block, float* out) {
  scale_and_add<32>(nibbles(block + 4).data(), half_at(block), half_at(block + 2), out);
}

void q5_0(const Byte* block, float* out) {
  scale<32>(five_bits(block + 2, block + 6).data(), 16, half_at(block), out);
}

void q5_1(const Byte* block, float* out) {
  scale_and_add<32>(five_bits(block + 4, block + 8).data(), half_at(block), half_at(block + 2),
                    out);
}

void q8_0(const Byte* block, float* out) {
  scale<32>(load_unaligned<Codes<32>>(block + 2).data(), 0, half_at(block), out);
}

void iq4_nl(const Byte* block, float* out) {
  scale<32>(looked_up(block + 2, kUnevenLevels).data(), 0, half_at(block), out);
}

// The step is half of 2 to the power of (the first byte - 127), since the levels are doubled.
void mxfp4(const Byte* block, float* out) {
  const std::uint32_t power = block[0];
  const std::uint32_t step = power < 2 ? 0x200000U << power : (power - 1) << 23;
  scale<32>(looked_up(block + 1, kDoubledFloat4).data(), 0, std::bit_cast<float>(step), out);
}

// 16 bytes of a 4-bit scale and minimum; 64 of codes; the two steps.
void q2_k(const Byte* block, float* out) {
  Codes<256> codes{};
  for (std::size_t i = 0; i < 2; ++i) add_fields<2, 32>(block + 16 + (32 * i), &codes.at(128 * i));
  const float step = half_at(block + 80);
  const float least = half_at(block + 82);
  for (std::size_t i = 0; i < 16; ++i) {
    scale_and_add<16>(&codes.at(16 * i), step * static_cast<float>(block[i] & 15),
                      -(least * static_cast<float>(block[i] >> 4)), out + (16 * i));
  }
}

// 32 bytes of third bits; 64 of the lower two; 12 of 6-bit scales; the step.
void q3_k(const Byte* block, float* out) {
  Codes<256> codes{};
  for (std::size_t i = 0; i < 2; ++i) add_fields<2, 32>(block + 32 + (32 * i), &codes.at(128 * i));
  add_fields<1, 32, 2>(block, codes.data());
  Codes<16> scales{};
  add_fields<4, 8>(block + 96, scales.data());
  add_fields<2, 4, 4>(block + 104, scales.data());
  const float step = half_at(block + 108);
  for (std::size_t i = 0; i < 16; ++i) {
    scale<16>(&codes.at(16 * i), 4, step * static_cast<float>(scales.at(i) - 32), out + (16 * i));
  }
}

// The two steps; 12 bytes of 6-bit scales and minimums; perhaps 32 of fifth bits; 128 of nibbles.
template <bool HasFifthBits>
void q45_k(const Byte* block, float* out) {
  Codes<256> codes{};
  const Byte* const low = block + (HasFifthBits ? 48 : 16);
  for (std::size_t i = 0; i < 4; ++i) add_fields<4, 32>(low + (32 * i), &codes.at(64 * i));
  if (HasFifthBits) add_fields<1, 32, 4>(block + 16, codes.data());
  const float step = half_at(block);
  const float least = half_at(block + 2);
  const Byte* const six = block + 4;
  std::array<int, 8> times{};
  std::array<int, 8> below{};
  for (std::size_t i = 0; i < 4; ++i) {
    times.at(i) = six[i] & 63;
    below.at(i) = six[i + 4] & 63;
    times.at(i + 4) = (six[i + 8] & 15) | (six[i] >> 6 << 4);
    below.at(i + 4) = (six[i + 8] >> 4) | (six[i + 4] >> 6 << 4);
  }
  for (std::size_t i = 0; i < 8; ++i) {
    scale_and_add<32>(&codes.at(32 * i), step * static_cast<float>(times.at(i)),
                      -(least * static_cast<float>(below.at(i))), out + (32 * i));
  }
}

// 128 bytes of nibbles; 64 of the upper two bits; 16 signed scales; the step.
void q6_k(const Byte* block, float* out) {
  Codes<256> codes{};
  for (std::size_t i = 0; i < 2; ++i) {
    add_fields<4, 64>(block + (64 * i), &codes.at(128 * i));
    add_fields<2, 32, 4>(block + 128 + (32 * i), &codes.at(128 * i));
  }
  const auto scales = load_unaligned<Codes<16>>(block + 192);
  const float step = half_at(block + 208);
  for (std::size_t i = 0; i < 16; ++i) {
    scale<16>(&codes.at(16 * i), 32, step * static_cast<float>(scales.at(i)), out + (16 * i));
  }
}

// The step; 2 bytes of the scales' upper bits; 4 of their nibbles; 128 of indices.
void iq4_xs(const Byte* block, float* out) {
  const float step = half_at(block);
  const unsigned upper = load_unaligned<std::uint16_t>(block + 2);
  const auto lower = load_unaligned<std::uint32_t>(block + 4);
  for (std::size_t i = 0; i < 8; ++i) {
    const auto times =
        static_cast<int>(((lower >> (4 * i)) & 15) | (((upper >> (2 * i)) & 3) << 4));
    scale<32>(looked_up(block + 8 + (16 * i), kUnevenLevels).data(), 0,
              step * static_cast<float>(times - 32), out + (32 * i));
  }
}

template <std::size_t Values, std::size_t Bytes, void (*Decode)(const Byte*, float*)>
void each_block(std::span<std::byte> blocks, std::byte* out) {
  std::array<float, Values> values{};
  for (std::size_t at = 0; at < blocks.size(); at += Bytes, out += sizeof values) {
    Decode(reinterpret_cast<const Byte*>(&blocks[at]), values.data());
    std::memcpy(out, values.data(), sizeof values);
  }
}

template <std::size_t Values, std::size_t Bytes, void (*Decode)(const Byte*, float*)>
constexpr Type blocks(std::uint32_t id, std::string_view name) {
  return {id, name, Values, Bytes, each_block<Values, Bytes, Decode>};
}

constexpr auto kTypes = std::to_array<Type>({
    {0, "F32", 1, 4, nullptr, DType::float32},
    {1, "F16", 1, 2, nullptr, DType::float16},
    {30, "BF16", 1, 2, nullptr, DType::bfloat16},
    {28, "F64", 1, 8, nullptr, DType::float64},
    {24, "I8", 1, 1, nullptr, DType::int8},
    {25, "I16", 1, 2, nullptr, DType::int16},
    {26, "I32", 1, 4, nullptr, DType::int32},
    {27, "I64", 1, 8, nullptr, DType::int64},
    blocks<32, 18, q4_0>(2, "Q4_0"),
    blocks<32, 20, q4_1>(3, "Q4_1"),
    blocks<32, 22, q5_0>(6, "Q5_0"),
    blocks<32, 24, q5_1>(7, "Q5_1"),
    blocks<32, 34, q8_0>(8, "Q8_0"),
    blocks<32, 18, iq4_nl>(20, "IQ4_NL"),
    blocks<32, 17, mxfp4>(39, "MXFP4"),
    blocks<256, 84, q2_k>(10, "Q2_K"),
    blocks<256, 110, q3_k>(11, "Q3_K"),
    blocks<256, 144, q45_k<false>>(12, "Q4_K"),
    blocks<256, 176, q45_k<true>>(13, "Q5_K"),
    blocks<256, 210, q6_k>(14, "Q6_K"),
    blocks<256, 136, iq4_xs>(23, "IQ4_XS"),
    {9, "Q8_1", 32, 40},
    {15, "Q8_K", 256, 292},
    {16, "IQ2_XXS", 256, 66},
    {17, "IQ2_XS", 256, 74},
    {18, "IQ3_XXS", 256, 98},
    {19, "IQ1_S", 256, 50},
    {21, "IQ3_S", 256, 110},
    {22, "IQ2_S", 256, 82},
    {29, "IQ1_M", 256, 56},
    {34, "TQ1_0", 256, 54},
    {35, "TQ2_0", 256, 66},
    {40, "NVFP4", 64, 36},
    {41, "Q1_0", 128, 18},
});

}  // namespace

const Type* find_type(std::uint32_t id) {
  const auto found =
      std::ranges::find(kTypes, id, &Type::id);  // NOLINT(readability-qualified-auto)
  return found == kTypes.end() ? nullptr : &*found;
}

}  // namespace tensorlift::gguf
