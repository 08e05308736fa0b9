// Reads loaded buffers back from their devices, and compares them with the file.
#pragma once

#include <cstdint>
#include <span>

#include "placement/layout.h"

namespace tensorlift {

// Takes the arguments of `transfer`, and shares no plan, thread or ring with it, so that it can
// expose their faults too. Throws `device` at the first difference. Returns the bytes compared.
std::uint64_t compare_with_file(const Manifest& manifest, std::span<const Block> blocks,
                                std::span<const Buffer> buffers, std::span<Device* const> devices,
                                const TransferOptions& options);

}  // namespace tensorlift
