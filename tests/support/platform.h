#pragma once

#include <string_view>

namespace tensorlift::test {

// False in a build with the POSIX layer alone.
inline constexpr bool kHasLinuxAdditions = std::string_view(TENSORLIFT_PLATFORM) == "linux";

}  // namespace tensorlift::test
