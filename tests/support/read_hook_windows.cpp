#include "support/read_hook_windows.h"

#include <gtest/gtest.h>
#include <winternl.h>

#include "platform/library.h"

namespace tensorlift::test {
namespace {

std::function<BOOL(ReadCall)> read_answer;

ULONG mode_of(HANDLE file) {
  IO_STATUS_BLOCK status{};
  ULONG mode = 0;
  EXPECT_EQ(NtQueryInformationFile(file, &status, &mode, sizeof mode, FileModeInformation), 0);
  return mode;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-reserved-identifier): the linker chooses the name.
extern "C" BOOL __wrap_ReadFile(HANDLE file, void* out, DWORD size_bytes, DWORD* count,
                                OVERLAPPED* overlapped) {
  const ReadCall call{file, out, size_bytes, count, overlapped};
  return read_answer ? read_answer(call) : call.run();
}

bool ReadCall::is_unbuffered() const {
  return (mode_of(file) & FILE_NO_INTERMEDIATE_BUFFERING) != 0;
}

bool ReadCall::is_synchronous() const {
  return (mode_of(file) & (FILE_SYNCHRONOUS_IO_ALERT | FILE_SYNCHRONOUS_IO_NONALERT)) != 0;
}

BOOL ReadCall::run() const {
  // lld's __real_ReadFile would lead back to the hook.
  static const auto read_file =
      reinterpret_cast<decltype(&ReadFile)>(SharedLibrary("kernel32.dll").symbol("ReadFile"));
  return read_file(file, out, size_bytes, count, overlapped);
}

BOOL ReadCall::fail(DWORD code) {
  SetLastError(code);
  return FALSE;
}

ReadHook::ReadHook(std::function<BOOL(ReadCall)> answer) {
  read_answer = std::move(answer);
}

ReadHook::~ReadHook() {
  read_answer = nullptr;
}

}  // namespace tensorlift::test
