// Says what a file is when it is not a checkpoint.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tensorlift/source.h"

namespace tensorlift {

// For a file that no reader recognises. `head` is its first bytes.
[[noreturn]] void diagnose_unknown(const Source& source, std::string_view head);

// Whether it is named as one rank's share of a torch.distributed.checkpoint.
bool is_distributed_piece(std::string_view name);

// Whether `name` ends as checkpoints usually do.
bool has_checkpoint_suffix(std::string_view name);

bool is_all_zero(std::string_view bytes);

// The last `size_bytes` of the source, or all of a shorter one.
std::string read_tail(const Source& source, std::uint64_t size_bytes);

}  // namespace tensorlift
