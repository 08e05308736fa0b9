// The one exception that the library throws.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace tensorlift {

enum class ErrorKind : std::uint8_t {
  io,                // The system could not open or read a file.
  corrupt,           // The bytes are not a whole, undamaged checkpoint.
  unsupported,       // A valid file or request that the library cannot serve.
  refused,           // The file asks for something unsafe.
  limit,             // The input is past a documented limit.
  unavailable,       // The device is absent.
  device,            // The device or its driver failed.
  out_of_memory,     // The device or the host is full.
  invalid_argument,  // The caller's request is wrong.
  cancelled,         // For progress callbacks to throw.
};

std::string_view to_string(ErrorKind kind);

// `what()` is one line, safe to print: text that came from a file is escaped.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, int system_code = 0)
      : std::runtime_error(message), kind_(kind), system_code_(system_code) {}

  ErrorKind kind() const noexcept { return kind_; }

  // The errno value behind an `io` error, or zero.
  int system_code() const noexcept { return system_code_; }

  // This error with the file's name in front. An error that already names a file is unchanged.
  Error in_file(std::string_view file) const;

  // This error with `subject` (a tensor, a record) in front, but after the name of its file.
  Error about(std::string_view subject) const;

 private:
  ErrorKind kind_;
  int system_code_;
  std::size_t file_bytes_ = 0;  // Of the message's start, where that names a file.
};

}  // namespace tensorlift
