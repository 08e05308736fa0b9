// What every fuzz target does with its input.
#pragma once

#include <cstdint>
#include <string_view>

namespace tensorlift::test {

// Which parser's corpus an input belongs in. The library recognises formats by content, so without
// this every target would drift to the same inputs.
enum class Family : std::uint8_t { zip, safetensors, legacy };

Family family_of(std::string_view bytes);

// Opens and lists the checkpoint, and if it is small, verifies and loads it. Aborts if the library
// breaks a promise, and lets any exception but Error escape.
void exercise(std::string_view bytes);

}  // namespace tensorlift::test
