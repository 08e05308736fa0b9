// Throwing errors, and putting untrusted text into their messages.
#pragma once

#include <fmt/format.h>

#include <new>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorlift/error.h"

namespace tensorlift {

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void corrupt(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorKind::corrupt, format, std::forward<Args>(args)...);
}

// Throws "`action`: the system's text for `code`".
[[noreturn]] void fail_system(int code, std::string_view action);

// `text` with control characters and invalid UTF-8 escaped.
std::string printable(std::string_view text);

// The same for a path: Windows' backslashes are not doubled.
std::string printable_path(std::string_view path);

// `printable` in double quotes, cut short if it is long.
std::string quote(std::string_view text);

// The first few of `texts`, quoted and joined by commas.
std::string quote_list(const std::vector<std::string>& texts);

// Runs `work`, and names `file` in any Error that escapes.
template <class Work>
auto naming_file(std::string_view file, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw error.in_file(file);
  } catch (const std::bad_alloc&) {
    throw Error(ErrorKind::out_of_memory, "the host is out of memory").in_file(file);
  }
}

}  // namespace tensorlift
