// An owned file descriptor, and the loops that system calls on one need.
#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "base/fail.h"

namespace tensorlift {

// macOS refuses a read or a write of 2 GiB.
inline constexpr std::size_t kMostBytesPerCall = std::size_t{1} << 30;

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}

  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}

  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }

  ~Descriptor() {
    if (valid()) close(number_);
  }

  int number() const { return number_; }

  bool valid() const { return number_ >= 0; }

  // Whether this lies in the first of so many equal parts of the descriptors that the process may
  // have. The system gives out the lowest free one, so to keep only those leaves the rest alone.
  bool is_in_first(unsigned parts) const {
    rlimit limit{};
    return getrlimit(RLIMIT_NOFILE, &limit) != 0 ||
           static_cast<rlim_t>(number_) < limit.rlim_cur / parts;
  }

 private:
  int number_;
};

using FileStatus = struct stat;

inline FileStatus status_of(const Descriptor& file) {
  FileStatus status{};
  if (fstat(file.number(), &status) != 0) fail_system(errno, "cannot examine the file");
  return status;
}

template <class Call>
auto retry_interrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

inline void write_all(const Descriptor& file, std::uint64_t offset,
                      std::span<const std::byte> bytes, std::string_view action) {
  while (!bytes.empty()) {
    const ssize_t count = retry_interrupted([&] {
      return pwrite(file.number(), bytes.data(), std::min(bytes.size(), kMostBytesPerCall),
                    static_cast<off_t>(offset));
    });
    if (count <= 0) fail_system(count < 0 ? errno : ENOSPC, action);
    offset += static_cast<std::uint64_t>(count);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

}  // namespace tensorlift
