#pragma once

#include <sys/syscall.h>
#include <unistd.h>

namespace tensorlift {

// The kernel's number for this thread. glibc has `gettid` only from 2.30.
inline pid_t thread_id() {
  return static_cast<pid_t>(syscall(SYS_gettid));
}

}  // namespace tensorlift
