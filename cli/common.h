// What several subcommands need.
#pragma once

#include <chrono>

#include "api/access.h"
#include "commands.h"
#include "output.h"

namespace tensorlift::cli {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start);

std::string count_of_tensors(std::size_t count);
std::string printable_list(const std::vector<std::string>& texts);

Checkpoint open_checkpoint(const Arguments& arguments, const std::string& file);

// `file`, or for a URL the form of it that holds no credentials.
std::string shown_name(const Checkpoint& checkpoint, const std::string& file);

LoadOptions load_options(const Arguments& arguments);

void warn_of_overflow(const std::vector<std::string>& names, const Arguments& arguments);

}  // namespace tensorlift::cli
