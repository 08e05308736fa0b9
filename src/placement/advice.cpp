#include "placement/advice.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/fail.h"

namespace tensorlift {

std::string absent_device_advice(const std::vector<std::string>& saved,
                                 const std::vector<std::string>& present) {
  constexpr std::size_t kShownTags = 16;
  std::string tags = saved.empty() ? "no device" : "";
  for (std::size_t i = 0; i < std::min(saved.size(), kShownTags); ++i) {
    tags += (i == 0 ? "" : ", ") + quote(saved[i]);
  }
  const std::string accelerator =
      present.size() > 1 ? fmt::format("map_location=\"{}\" or ", present[1]) : "";
  return fmt::format(
      "the file was saved from {}, and the devices here are {}; load it with "
      "{}map_location=\"cpu\"",
      tags, fmt::join(present, ", "), accelerator);
}

}  // namespace tensorlift
