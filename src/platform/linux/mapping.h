// Private file mappings that survive a rewrite of their file.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "platform/linux/descriptor.h"

namespace tensorlift {

// Truncating a mapped file kills the process at its next access, and saving over a checkpoint does
// just that. So a mapping holds a lease on its file, where the system grants one: a writer's `open`
// then waits while the mapped bytes move into anonymous memory at the same addresses.
struct Mapping {
  std::byte* data = nullptr;
  bool is_leased = false;
  std::atomic<bool> has_left_file = false;  // Set before the writer goes on.
};

// Maps the first `size_bytes` of `file`, copy-on-write. Null if the file cannot be mapped.
std::shared_ptr<Mapping> map_private(const Descriptor& file, std::size_t size_bytes);

}  // namespace tensorlift
