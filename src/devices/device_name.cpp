#include "devices/device_name.h"

#include <fmt/format.h>

#include <cstdint>

#include "base/text.h"

namespace tensorlift {

std::optional<DeviceName> parse_device_name(std::string_view text) {
  if (const auto index = parse_number<std::uint16_t>(text)) return DeviceName{"cuda", *index};
  const bool indexed = contains(text, ":");
  DeviceName name{std::string(take_until(text, ':')), std::nullopt};
  const bool is_word = !name.type.empty() && name.type[0] > '9' &&
                       lowercase(name.type).find_first_not_of(
                           "abcdefghijklmnopqrstuvwxyz_0123456789") == std::string::npos;
  if (indexed) name.index = parse_number<std::uint16_t>(text);
  if (!is_word || indexed != name.index.has_value()) return std::nullopt;
  if (name.type == "cpu" || name.type == "meta") name.index.reset();
  return name;
}

std::string to_string(const DeviceName& name) {
  return name.index ? fmt::format("{}:{}", name.type, *name.index) : name.type;
}

}  // namespace tensorlift
