// What the formats and the engine know of each element type.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorlift/dtype.h"

namespace tensorlift {

struct DTypeTraits {
  DType dtype;
  std::string_view name;
  std::uint8_t size_bytes;
  std::uint8_t swap_bytes;         // The unit of a byte swap: half an element for complex types.
  std::string_view storage_class;  // Empty for the types that torch saves as untyped storages.
  std::string_view safetensors_code;
};

// In the order of the enumeration.
std::span<const DTypeTraits> all_dtypes();

inline const DTypeTraits& traits(DType dtype) {
  return all_dtypes()[static_cast<std::size_t>(dtype)];
}

std::optional<DType> dtype_of_storage_class(std::string_view name);
std::optional<DType> dtype_of_safetensors_code(std::string_view code);

// The bytes that `count` values take. torch's sub-byte quantized types count values, not bytes.
std::uint64_t packed_bytes(DType dtype, std::uint64_t count);

constexpr bool is_cast_source(DType dtype) {
  return dtype <= DType::float8_e8m0fnu;
}

constexpr bool is_cast_target(DType dtype) {
  return dtype <= DType::bfloat16;
}

std::vector<std::string> cast_target_names();

// Throws `invalid_argument`, and lists the choices, unless this names a dtype that loads can cast
// to.
void check_cast_target(std::string_view dtype_name);

constexpr bool is_quantized(DType dtype) {
  return dtype >= DType::qint32 && dtype <= DType::quint2x4;
}

}  // namespace tensorlift
