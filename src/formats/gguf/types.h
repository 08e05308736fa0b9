// The types of a GGUF file's tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "tensorlift/dtype.h"

namespace tensorlift::gguf {

struct Type {
  std::uint32_t id;
  std::string_view name;
  std::size_t block_values;
  std::size_t block_bytes;
  // Turns whole blocks into float32, which need not be aligned. Null for a plain type, and for one
  // that can only be had packed.
  void (*dequantise)(std::span<std::byte> blocks, std::byte* out) = nullptr;
  std::optional<DType> plain{};
};

// Null for an id that is unknown.
const Type* find_type(std::uint32_t id);

}  // namespace tensorlift::gguf
