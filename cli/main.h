// The tool, given its arguments as text. Each system's entry point calls it.
#pragma once

#include <string>
#include <vector>

namespace tensorlift::cli {

// `words` leaves out the program's name. Returns the exit status.
int run(std::vector<std::string> words);

}  // namespace tensorlift::cli
