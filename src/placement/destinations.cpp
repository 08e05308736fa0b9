#include "placement/destinations.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "manifest/cast_rules.h"
#include "manifest/index.h"
#include "manifest/rebuild.h"

namespace tensorlift {
namespace {

// An optimizer's step counter, or the state of a random number generator: torch wants both on the
// CPU, wherever the model is.
bool is_bookkeeping(const Manifest& manifest, const Entry& entry) {
  constexpr std::uint64_t kCpuGeneratorBytes = 5056;
  const Dense& dense = manifest.tensors[entry.dense];
  if (manifest.locations[manifest.storage_of(dense.reference).location] != "cpu") return false;
  if (is_step_count(manifest, entry)) return true;
  const std::string name = lowercase(entry.name);
  return dense.dtype == DType::uint8 && dense.rank == 1 &&
         (dense.count == kCpuGeneratorBytes || contains(name, "rng") || contains(name, "random") ||
          contains(name, "generator"));
}

using DeviceRules = std::map<std::string_view, std::string>;

// The device of the longest prefix of `name` that has one, or null.
const std::string* device_for(const DeviceRules& rules, std::string_view name) {
  auto rule = rules.end();
  const bool found = any_prefix(name, [&](std::string_view prefix) {
    rule = rules.find(prefix);
    return rule != rules.end();
  });
  return found ? &rule->second : nullptr;
}

bool is_wrapper_subclass(const pickle::Graph& graph, NodeId node) {
  const auto rebuild = rebuild_at(graph, node);
  return rebuild && rebuild->function == "wrapper_subclass";
}

// The node that makes the wrapper subclass which this entry is, or kNone.
NodeId wrapper_at(const Manifest& manifest, const Entry& entry) {
  if (!entry.is_tensor || entry.dense != kNone) return kNone;
  const NodeId node = tensor_at(manifest, entry.node).value_or(TensorValue()).node;
  return node != kNone && is_wrapper_subclass(manifest.graph, node) ? node : kNone;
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
    DeviceRules devices;
    for (const auto& [prefix, device] : device_map)
      devices[prefix] = MapLocation(device).resolve("");
    const Entry* unmatched = nullptr;
    bool matched = false;
    for_each_named([&](const Entry& entry, std::uint32_t& device) {
      const std::string* const wanted = device_for(devices, entry.name);
      if (wanted == nullptr) {
        unmatched = &entry;
        return;
      }
      matched = true;
      if (device != kNone && chosen_.devices[device] != *wanted) {
        fail(ErrorKind::invalid_argument,
             "device_map puts tensor {} on {}, but under another name it is on {}",
             quote(entry.name), *wanted, chosen_.devices[device]);
      }
      device = intern(*wanted);
    });
    if (!matched && unmatched != nullptr) {
      fail(ErrorKind::invalid_argument, "device_map matches no tensor; they have names such as {}",
           quote(unmatched->name));
    }
    place_wrappers(devices);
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
  // A wrapper has no data, but says where its inner tensors are. It follows the rule for its own
  // name, or else that of the first tensor inside it that has one.
  void place_wrappers(const DeviceRules& devices) {
    const auto& entries = manifest_.index().entries;
    std::vector<const std::string*> wanted(entries.size());
    std::map<NodeId, std::uint32_t> of_node;
    for (std::size_t i = entries.size(); i-- > 0;) {  // Children come after their parents.
      const Entry& entry = entries[i];
      if (const auto* own = entry.is_tensor ? device_for(devices, entry.name) : nullptr)
        wanted[i] = own;
      if (wanted[i] == nullptr) continue;
      if (entry.parent != kNone) wanted[entry.parent] = wanted[i];
      if (const NodeId node = wrapper_at(manifest_, entry); node != kNone)
        of_node[node] = intern(*wanted[i]);
    }
    if (of_node.empty()) return;
    for (const NodeId node : selection_.nodes) {
      if (!is_wrapper_subclass(manifest_.graph, node)) continue;
      const auto found = of_node.find(node);
      chosen_.of_wrapper.push_back(found == of_node.end() ? kNone : found->second);
    }
  }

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
