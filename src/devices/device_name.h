// The spelling of a device: a type, and perhaps an index.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace tensorlift {

struct DeviceName {
  std::string type;
  std::optional<int> index;
};

// A bare number is a CUDA index, as in torch. "cpu:0" is "cpu".
std::optional<DeviceName> parse_device_name(std::string_view text);

std::string to_string(const DeviceName& name);

}  // namespace tensorlift
