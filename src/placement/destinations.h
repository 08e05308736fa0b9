// Chooses a device for each selected reference.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "placement/selection.h"
#include "tensorlift/options.h"

namespace tensorlift {

inline constexpr std::uint32_t kCpuDestination = 0;

struct Destinations {
  std::vector<std::string> devices{"cpu"};  // As the rules or the file spell them.
  std::vector<std::uint32_t> of_reference;  // In the order of Selection::references.
  // With a device map: for each selected wrapper subclass, in the order in which they are rebuilt.
  // kNone if it follows the map location.
  std::vector<std::uint32_t> of_wrapper{};
};

Destinations choose_destinations(const Manifest& manifest, const Selection& selection,
                                 const MapLocation& map_location, const DeviceMap& device_map,
                                 bool bookkeeping_on_cpu);

}  // namespace tensorlift
