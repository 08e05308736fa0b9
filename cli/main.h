// The tool, given its arguments as text. Each system's entry point calls it.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tensorlift/checkpoint.h"

namespace tensorlift::cli {

// Gives null for what is no URL.
using OpenUrl =
    std::function<std::shared_ptr<const Manifest>(const std::string&, const OpenOptions&)>;

// `words` leaves out the program's name. Returns the exit status.
int run(std::vector<std::string> words);

// The same for a program that can read URLs, and that reports exceptions itself.
int dispatch(std::vector<std::string> words, const OpenUrl& open_url);

}  // namespace tensorlift::cli
