// What the system knows of this process.
#pragma once

#include <cstdint>
#include <string>

namespace tensorlift {

// How many forks lie between this process and the one that loaded the library.
unsigned fork_depth();

// The most memory that this process has had resident.
std::uint64_t peak_resident_bytes();

// What is resident now and belongs to no file, so that the system cannot reclaim it.
std::uint64_t anonymous_resident_bytes();

// Empty if it is not set. UTF-8 on Windows.
std::string environment_text(const char* variable);

bool stderr_is_terminal();

}  // namespace tensorlift
