#include "base/fail.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <system_error>

namespace tensorlift {

std::string_view to_string(ErrorKind kind) {
  static constexpr std::array<std::string_view, 10> kNames = {
      "io",          "corrupt", "unsupported",   "refused",          "limit",
      "unavailable", "device",  "out_of_memory", "invalid_argument", "cancelled"};
  return kNames.at(static_cast<std::size_t>(kind));
}

Error Error::about(std::string_view subject) const {
  const std::string_view message = what();
  const std::string_view rest = message.substr(file_bytes_);
  if (file_bytes_ != 0 && rest.starts_with(subject)) return *this;
  Error named(kind_, fmt::format("{}{}: {}", message.substr(0, file_bytes_), subject, rest),
              system_code_);
  named.file_bytes_ = file_bytes_;
  return named;
}

Error Error::in_file(std::string_view file) const {
  if (file_bytes_ != 0) return *this;
  const std::string name = printable_path(file);
  Error named = about(name);
  named.file_bytes_ = name.size() + 2;
  return named;
}

void fail_system(int code, std::string_view action) {
  throw Error(ErrorKind::io, fmt::format("{}: {}", action, std::generic_category().message(code)),
              code);
}

std::string printable(std::string_view text) {
  const std::string quoted = fmt::format("{:?}", text);
  return quoted.substr(1, quoted.size() - 2);
}

std::string printable_path(std::string_view path) {
  constexpr auto kSeparator = static_cast<char>(std::filesystem::path::preferred_separator);
  std::string shown;
  for (std::size_t end = 0; (end = path.find(kSeparator)) != std::string_view::npos;) {
    shown += printable(path.substr(0, end)) + kSeparator;
    path.remove_prefix(end + 1);
  }
  return shown + printable(path);
}

std::string quote(std::string_view text) {
  constexpr std::size_t kShownBytes = 200;
  return fmt::format("{:?}{}", text.substr(0, kShownBytes), text.size() > kShownBytes ? "..." : "");
}

std::string quote_list(const std::vector<std::string>& texts) {
  constexpr std::size_t kShown = 16;
  std::string list;
  for (std::size_t i = 0; i < std::min(texts.size(), kShown); ++i) {
    list += (i == 0 ? "" : ", ") + quote(texts[i]);
  }
  if (texts.size() > kShown) list += fmt::format(" and {} more", texts.size() - kShown);
  return list;
}

}  // namespace tensorlift
