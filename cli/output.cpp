#include "output.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <system_error>

#include "platform/process.h"

namespace tensorlift::cli {

void print_json(const Json& report) {
  fmt::print("{}\n", report.dump(2, ' ', true, Json::error_handler_t::replace));
}

std::string compact(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace);
}

void print_error(std::string_view line) {
  try {
    // Unlike stdio, fmt gives a Windows console UTF-16, which it shows whatever its code page.
    fmt::print(stderr, "{}\n", line);
  } catch (const std::exception&) {
    return;
  }
}

std::string human_bytes(std::uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double size = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return fmt::format("{:.1f} {}", size, kUnits.at(unit));
}

void print_table(const std::vector<std::vector<std::string>>& rows) {
  constexpr std::size_t kMaxWidth = 80;  // One long name must not pad every row.
  std::vector<std::size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::clamp(row[i].size(), widths[i], kMaxWidth);
    }
  }
  for (const auto& row : rows) {
    for (std::size_t i = 0; i + 1 < row.size(); ++i) fmt::print("{:{}}  ", row[i], widths[i]);
    fmt::print("{}\n", row.back());
  }
}

ProgressBar::~ProgressBar() {
  if (drawn_) std::fputs("\r\x1b[K", stderr);
}

ProgressFn ProgressBar::callback() {
  if (!stderr_is_terminal()) return {};
  return [this](std::uint64_t done_bytes, std::uint64_t total_bytes) {
    constexpr std::size_t kWidth = 30;
    if (total_bytes == 0) return;
    const std::string filled(kWidth * done_bytes / total_bytes, '#');
    fmt::print(stderr, "\r[{:{}}] {} of {}\x1b[K", filled, kWidth, human_bytes(done_bytes),
               human_bytes(total_bytes));
    drawn_ = true;
  };
}

}  // namespace tensorlift::cli
