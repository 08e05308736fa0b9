// The Windows API, with what every use of it needs: owned handles, wide text, long paths, errors.
#pragma once

#ifndef NOMINMAX
#define NOMINMAX
#endif
#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#include <windows.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

namespace tensorlift {

// As on POSIX, a file that the library has open can still be written, renamed and deleted.
inline constexpr DWORD kShareAll = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

class Handle {
 public:
  // Takes either of the two values by which Windows reports a failure.
  explicit Handle(HANDLE value = nullptr)
      : value_(value == INVALID_HANDLE_VALUE ? nullptr : value) {}

  Handle(Handle&& other) noexcept : value_(std::exchange(other.value_, nullptr)) {}

  Handle& operator=(Handle&& other) noexcept {
    std::swap(value_, other.value_);
    return *this;
  }

  ~Handle() {
    if (valid()) CloseHandle(value_);
  }

  HANDLE get() const { return value_; }

  bool valid() const { return value_ != nullptr; }

 private:
  HANDLE value_;
};

// What is not valid Unicode becomes U+FFFD.
std::string to_utf8(std::wstring_view text);
std::wstring to_wide(std::string_view text);

// The result of a call that takes a buffer and its length, and returns the length that it used or,
// if that is more, the length that it needs. Empty if the call fails.
template <class Call>
std::wstring wide_result(const Call& call) {
  std::wstring text(MAX_PATH, L'\0');
  for (;;) {
    const DWORD length = call(text.data(), static_cast<DWORD>(text.size()));
    const bool fits = length < text.size();
    text.resize(fits ? length : std::size_t{length} + 1);
    if (fits) return text;
  }
}

// Empty if it is unset. Not the C runtime's copy: a program may hold several runtimes.
std::wstring environment_variable(std::string_view name);

// `path` made absolute, in the \\?\ form, which has no limit of 260 characters.
std::wstring extended_path(const std::filesystem::path& path);

MEMORYSTATUSEX memory_status();

// The system's text for an error code, on one line.
std::string windows_message(DWORD code);

// As `fail_system`. The Error carries the errno value that is nearest to `code`.
[[noreturn]] void fail_windows(DWORD code, std::string_view action);

inline void check_windows(bool succeeded, std::string_view action) {
  if (!succeeded) fail_windows(GetLastError(), action);
}

}  // namespace tensorlift
