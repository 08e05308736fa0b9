// An owned file descriptor.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <string>
#include <utility>

namespace tensorlift {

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

  // The same file, even if it was renamed or deleted, opened afresh. Invalid if that is refused.
  Descriptor reopen(int flags) const {
    const std::string path = "/proc/self/fd/" + std::to_string(number_);
    return Descriptor(open(path.c_str(), flags | O_CLOEXEC));
  }

 private:
  int number_;
};

}  // namespace tensorlift
