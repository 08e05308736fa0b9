// Reads decimal fractions, whatever the program's locale. macOS has no from_chars for them
// before 26.
#pragma once

#include <optional>
#include <string_view>

namespace tensorlift {

// All of `text` as a decimal number, an infinity or a NaN; or nothing.
std::optional<double> parse_real(std::string_view text);

}  // namespace tensorlift
