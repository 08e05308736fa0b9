// What the tests need of the operating system. One source file serves each system.
#pragma once

#include <filesystem>
#include <string>

namespace tensorlift::test {

// Runs the command-line tool in `folder`, with the substitute driver, and returns its exit status.
// Its output goes to the files "out" and "errors" there. `variable` is "NAME=value", or empty.
int run_cli(const std::filesystem::path& folder, const std::string& arguments,
            const std::string& variable);

}  // namespace tensorlift::test
