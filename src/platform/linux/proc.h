// Reaches an open file by a path.
#pragma once

#include <string>

#include "platform/posix/descriptor.h"

namespace tensorlift {

// A name for the file, whether or not it has one.
inline std::string proc_path(const Descriptor& file) {
  return "/proc/self/fd/" + std::to_string(file.number());
}

// The same file, even if it was renamed or deleted, opened afresh. Invalid if that is refused.
inline Descriptor reopen_by_proc(const Descriptor& file, int flags) {
  return Descriptor(open(proc_path(file).c_str(), flags | O_CLOEXEC));
}

}  // namespace tensorlift
