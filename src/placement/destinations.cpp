#include "placement/destinations.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "manifest/index.h"

namespace tensorlift {
namespace {

// An optimizer's step counter, or the state of a random number generator: torch wants both on the
// CPU, wherever the model is.
bool is_bookkeeping(const Manifest& manifest, const Entry& entry) {
  constexpr std::uint64_t kCpuGeneratorBytes = 5056;
  const Dense& dense = manifest.tensors[entry.dense];
  if (manifest.locations[manifest.storage_of(dense.reference).location] != "cpu") return false;
  const std::string name = lowercase(entry.name);
  if (dense.count == 1 && (name == "step" || name.ends_with(".step"))) return true;
  return dense.dtype == DType::uint8 && dense.rank == 1 &&
         (dense.count == kCpuGeneratorBytes || contains(name, "rng") || contains(name, "random") ||
          contains(name, "generator"));
}

class DestinationChooser {
 public:
  DestinationChooser(const Manifest& manifest, const Selection& selection)
      : manifest_(manifest), selection_(selection) {
    chosen_.of_reference.assign(selection.references.size(), kNone);
  }

  void keep_bookkeeping() {
    for_each_named([this](const Entry& entry, std::uint32_t& device) {
      if (is_bookkeeping(manifest_, entry)) device = kCpuDestination;
    });
  }

  void place_by_name(const DeviceMap& device_map) {
    std::map<std::string_view, std::string> devices;
    for (const auto& [prefix, device] : device_map)
      devices[prefix] = MapLocation(device).resolve("");
    const Entry* unmatched = nullptr;
    bool matched = false;
    for_each_named([&](const Entry& entry, std::uint32_t& device) {
      auto rule = devices.end();
      if (!any_prefix(entry.name, [&](std::string_view prefix) {
            rule = devices.find(prefix);
            return rule != devices.end();
          })) {
        unmatched = &entry;
        return;
      }
      matched = true;
      if (device != kNone && chosen_.devices[device] != rule->second) {
        fail(ErrorKind::invalid_argument,
             "device_map puts tensor {} on {}, but under another name it is on {}",
             quote(entry.name), rule->second, chosen_.devices[device]);
      }
      device = intern(rule->second);
    });
    if (!matched && unmatched != nullptr) {
      fail(ErrorKind::invalid_argument, "device_map matches no tensor; they have names such as {}",
           quote(unmatched->name));
    }
  }

  Destinations place_the_rest(const MapLocation& map_location) {
    std::vector<std::uint32_t> of_location(manifest_.locations.size(), kNone);
    for (std::size_t i = 0; i < selection_.references.size(); ++i) {
      const Reference& reference = manifest_.references[selection_.references[i]];
      std::uint32_t& device = chosen_.of_reference[i];
      if (reference.role == Role::nested_layout) device = kCpuDestination;
      if (device != kNone) continue;
      const std::uint32_t location = manifest_.storages[reference.storage].location;
      if (of_location[location] == kNone) {
        of_location[location] = intern(map_location.resolve(manifest_.locations[location]));
      }
      device = of_location[location];
    }
    return std::move(chosen_);
  }

 private:
  template <class Visit>
  void for_each_named(const Visit& visit) {
    for (const Entry& entry : manifest_.index().entries) {
      if (entry.dense == kNone) continue;
      const std::uint32_t reference = manifest_.tensors[entry.dense].reference;
      if (!std::ranges::binary_search(selection_.references, reference)) continue;
      visit(entry, chosen_.of_reference[selection_.position_of(reference)]);
    }
  }

  std::uint32_t intern(const std::string& device) {
    const auto id = std::ranges::find(chosen_.devices, device) - chosen_.devices.begin();
    if (id == std::ssize(chosen_.devices)) chosen_.devices.push_back(device);
    return static_cast<std::uint32_t>(id);
  }

  const Manifest& manifest_;
  const Selection& selection_;
  Destinations chosen_;
};

}  // namespace

Destinations choose_destinations(const Manifest& manifest, const Selection& selection,
                                 const MapLocation& map_location, const DeviceMap& device_map,
                                 bool bookkeeping_on_cpu) {
  DestinationChooser chooser(manifest, selection);
  if (!device_map.empty()) chooser.place_by_name(device_map);
  if (bookkeeping_on_cpu) chooser.keep_bookkeeping();
  return chooser.place_the_rest(map_location);
}

}  // namespace tensorlift
