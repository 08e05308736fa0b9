// The engine run backwards: from buffers, through staging, to host memory or a file.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "sink/output_file.h"
#include "tensorlift/options.h"

namespace tensorlift {

struct CopyOut {
  std::string label;  // What an error calls it.
  Device* device;
  Buffer buffer;
  std::uint64_t destination;  // An offset in the file; with no file, an address.
  // For a save, in place of a device: gives the bytes in order. Each piece lasts until the next
  // call.
  std::function<std::span<const std::byte>()> next_piece{};
};

// Copies each buffer, whole, to its destination. With `options.verify`, returns the CRC-32 of each.
// Blocks until all is done; when it throws, no copy is in flight.
std::vector<std::uint32_t> copy_out(std::span<const CopyOut> copies, const OutputFile* file,
                                    const TransferOptions& options);

}  // namespace tensorlift
