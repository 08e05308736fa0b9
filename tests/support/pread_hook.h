// Stands between the library and pread, through the linker's --wrap.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <functional>

namespace tensorlift::test {

struct PreadCall {
  int descriptor;
  void* out;
  std::size_t size_bytes;
  off_t offset;

  bool is_direct() const;

  // Makes the real call.
  ssize_t run() const;

  // Sets errno and returns what a failed call returns.
  static ssize_t fail(int code);
};

// Answers every pread, on any thread, for as long as it lives.
class PreadHook {
 public:
  explicit PreadHook(std::function<ssize_t(PreadCall)> answer);
  PreadHook(const PreadHook&) = delete;
  PreadHook& operator=(const PreadHook&) = delete;
  ~PreadHook();
};

}  // namespace tensorlift::test
