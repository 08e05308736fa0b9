// Makes a source of a stream that can be read only once, such as a pipe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "tensorlift/source.h"

namespace tensorlift {

// Copies a stream to a nameless file in `temporary_folder()`, and returns its bytes from `start`
// on. `read` runs on the calling thread, and returns how much of its argument it filled: zero at
// the end. What it throws passes through untouched; any other error names `name`.
std::shared_ptr<Source> spool(const std::function<std::size_t(std::span<std::byte>)>& read,
                              std::string name, std::uint64_t start = 0);

}  // namespace tensorlift
