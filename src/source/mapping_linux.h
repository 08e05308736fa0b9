// Private file mappings that survive a rewrite of their file.
#pragma once

#include <cstddef>
#include <memory>

#include "source/descriptor_linux.h"

namespace tensorlift {

// Maps the first `size_bytes` of `file`, copy-on-write. Null if the file cannot be mapped.
//
// Truncating a mapped file kills the process at its next access, and saving over a checkpoint does
// just that. So the mapping holds a lease on the file, where the system grants one: a writer's
// `open` then waits while the mapped bytes move into anonymous memory at the same addresses.
std::shared_ptr<std::byte> map_private(const Descriptor& file, std::size_t size_bytes);

}  // namespace tensorlift
