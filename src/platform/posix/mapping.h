// Private file mappings that survive a rewrite of their file, where the system allows that.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>

#include "platform/posix/descriptor.h"

namespace tensorlift {

// Truncating a mapped file kills the process at its next access, and saving over a checkpoint does
// just that. So on Linux a mapping has a lease on its file, where it can: a writer's `open` then
// waits while the mapped bytes move, at the same addresses, into anonymous memory or, if they are
// read-only, into a temporary file.
//
// All mappings of one file share a lease, and one thread watches all leases. A forked child has
// none of its parent's.
struct Mapping {
  std::byte* data = nullptr;
  std::atomic<bool> is_leased = false;
  std::atomic<bool> has_left_file = false;  // Set before the writer goes on.

  // Whether nothing that is done to the file can change the mapped bytes.
  bool is_safe() const { return is_leased || has_left_file; }
};

// Maps the first `size_bytes` of `file`, copy-on-write or read-only. Null if the file cannot be
// mapped. There is no lease if the system refuses one, or if the process has no descriptor or
// thread to spare.
std::shared_ptr<Mapping> map_private(const Descriptor& file, std::size_t size_bytes,
                                     bool is_writable);

// Guards what refers to mappings. A fork waits for it, so no child finds it locked. Its holder must
// neither make nor destroy a mapping.
std::mutex& mappings_mutex();

}  // namespace tensorlift
