// Walks a JSON document without building it, so that memory follows what the visitor keeps.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "tensorlift/source.h"

namespace tensorlift {

struct JsonEvent {
  enum class Type : std::uint8_t { object, array, string, count, null, boolean, other };

  Type type;
  std::span<const std::string> path;  // The keys that lead here. An array's elements have "".
  std::string_view text{};            // Of a string.
  std::uint64_t count = 0;            // A count is an integer that is not negative. True is 1.
};

// Reports each value as it begins. `what` names the document in errors.
void walk_json(const Source& source, std::uint64_t offset, std::uint64_t size_bytes,
               std::string_view what, const std::function<void(const JsonEvent&)>& visit);

// `text` as a JSON string. Throws `unsupported` unless it is UTF-8.
std::string json_string(std::string_view text);

}  // namespace tensorlift
