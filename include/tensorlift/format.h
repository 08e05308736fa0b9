// The formats of checkpoints.
#pragma once

#include <cstdint>
#include <string_view>

namespace tensorlift {

// `dcp` is torch.distributed.checkpoint, `zero` is DeepSpeed's, and `pt2` is torch.export's.
// clang-format off
enum class Format : std::uint8_t {
  zip, legacy, tar, torchscript, safetensors, sharded, gguf, dcp, zero, pt2,
};
// clang-format on

std::string_view to_string(Format format);

}  // namespace tensorlift
