// Puts a function between the library and ReadFile. The tests are linked with --wrap for it.
#pragma once

#include <functional>

#include "platform/windows/win32.h"

namespace tensorlift::test {

struct ReadCall {
  HANDLE file;
  void* out;
  DWORD size_bytes;
  DWORD* count;
  OVERLAPPED* overlapped;

  // How the handle was opened, as the kernel has it.
  bool is_unbuffered() const;
  bool is_synchronous() const;

  BOOL run() const;
  static BOOL fail(DWORD code);
};

// While it lives, `answer` serves every read, on any thread.
class ReadHook {
 public:
  explicit ReadHook(std::function<BOOL(ReadCall)> answer);
  ReadHook(const ReadHook&) = delete;
  ReadHook& operator=(const ReadHook&) = delete;
  ~ReadHook();
};

}  // namespace tensorlift::test
