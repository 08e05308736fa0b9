// Formatting for people and for programs.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "tensorlift/options.h"

namespace tensorlift::cli {

using Json = nlohmann::ordered_json;

// In ASCII, whatever the strings hold.
void print_json(const Json& report);

// The same on one line, as text that is safe to print.
std::string compact(const Json& value);

// A line on stderr. Where that cannot be written, the exit status is all that is left to tell.
void print_error(std::string_view line);

// Such as "1.5 GiB".
std::string human_bytes(std::uint64_t bytes);

void print_table(const std::vector<std::vector<std::string>>& rows);

// A bar on stderr, if that is a terminal. It is erased when the object is destroyed.
class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  ProgressFn callback();

 private:
  bool drawn_ = false;
};

}  // namespace tensorlift::cli
