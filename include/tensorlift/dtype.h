// Element types, named as torch names them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace tensorlift {

// clang-format off
enum class DType : std::uint8_t {
  float64, float32, float16, bfloat16,
  float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, float8_e5m3fnu, float8_e8m0fnu,
  float4_e2m1fn_x2,
  complex128, complex64, complex32, bcomplex32,
  int64, int32, int16, int8,
  uint64, uint32, uint16, uint8,
  boolean,
  qint32, qint8, quint8, quint4x2, quint2x4,
  bits16, bits8, bits4x2, bits2x4, bits1x8,
};
// clang-format on

// The name after "torch.", such as "bfloat16" or "bool".
std::string_view to_string(DType dtype);

std::optional<DType> parse_dtype(std::string_view name);

std::size_t element_bytes(DType dtype);

}  // namespace tensorlift
