// Fills buffers from a checkpoint's files.
#pragma once

#include <span>
#include <vector>

#include "placement/layout.h"
#include "tensorlift/checkpoint.h"
#include "transfer/overflow.h"

namespace tensorlift {

// Fills `buffers[i]` with `blocks[i]`, on `devices[blocks[i].device]`. A null device has its blocks
// checked and dropped. Blocks until all is done; when it throws, no copy is in flight.
TransferStats transfer(const Manifest& manifest, std::span<const Block> blocks,
                       std::span<const Buffer> buffers, std::span<Device* const> devices,
                       const TransferOptions& options, OverflowLog* overflows = nullptr);

// Writes nothing, and says of each buffer whether `transfer` would have changed it.
std::vector<bool> find_differences(const Manifest& manifest, std::span<const Block> blocks,
                                   std::span<const Buffer> buffers,
                                   std::span<Device* const> devices,
                                   const TransferOptions& options);

}  // namespace tensorlift
