#include "tensorlift/map_location.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "devices/device_name.h"

namespace tensorlift {
namespace {

std::string checked_device(std::string_view text) {
  const auto name = parse_device_name(trim(text));
  if (!name) {
    fail(ErrorKind::invalid_argument, "{} is not a device; write it as cpu, cuda or cuda:1",
         quote(text));
  }
  return to_string(*name);
}

// torch-directml's tensors are saved under torch's name for an unnamed private back end.
bool same_type(std::string_view rule, std::string_view saved) {
  return rule == saved || (rule == "dml" && saved == "privateuseone");
}

}  // namespace

MapLocation::MapLocation(std::string_view rules) {
  do {
    std::string_view rule = take_until(rules, ',');
    if (contains(rule, "=")) {
      const std::string_view from = take_until(rule, '=');
      add_rule(from, rule);
    } else if (rest_) {
      fail(ErrorKind::invalid_argument, "map_location names both {} and {} for all the rest",
           quote(*rest_), quote(rule));
    } else {
      rest_ = checked_device(rule);
    }
  } while (!rules.empty());
}

void MapLocation::add_rule(std::string_view from, std::string_view to) {
  if (trim(from).empty()) fail(ErrorKind::invalid_argument, "a map_location rule has no FROM");
  rules_.emplace_back(trim(from), checked_device(to));
}

std::optional<std::string> MapLocation::match(std::string_view saved) const {
  const auto tag = parse_device_name(saved);
  std::optional<std::string> by_type;
  for (const auto& [from, to] : rules_) {
    const auto rule = parse_device_name(from);
    if (!rule || !tag) {  // torch.serialization.register_package allows any tag.
      if (from == saved) return to;
    } else if (same_type(rule->type, tag->type)) {
      if (rule->index == tag->index.value_or(0)) return to;
      if (!rule->index && !by_type) by_type = to;
    }
  }
  return by_type;
}

std::string MapLocation::resolve(std::string_view saved) const {
  return match(saved).value_or(rest_.value_or(std::string(saved)));
}

bool MapLocation::misses_all(const std::vector<std::string>& saved) const {
  return !rules_.empty() && !saved.empty() &&
         std::ranges::none_of(saved, [this](const auto& tag) { return match(tag).has_value(); });
}

}  // namespace tensorlift
