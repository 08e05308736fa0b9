// How transformers and diffusers name a checkpoint's variants, shards and index.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace tensorlift {

// "model.safetensors" becomes "model.fp16.safetensors", and "model.safetensors.index.json" becomes
// "model.safetensors.index.fp16.json". An empty variant changes nothing.
std::string add_variant(std::string_view name, std::string_view variant);

struct VariantName {
  std::string plain;
  std::string variant;  // Empty if it has none.
};

// Undoes `add_variant` for a ".safetensors" or ".bin" file.
VariantName split_variant(std::string_view name);

// The name that the checkpoint of this index would have as one file. Empty if it is no index's.
std::optional<std::string> name_behind_index(std::string_view name);

// "model.safetensors" becomes "model-00002-of-00003.safetensors".
std::string shard_name(std::string_view name, std::size_t number, std::size_t count);

// Undoes `shard_name`. Empty if it is no shard's.
std::optional<std::string> name_behind_shard(std::string_view name);

}  // namespace tensorlift
