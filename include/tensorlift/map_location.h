// Rules that turn the device a storage was saved from into the device it is loaded to.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tensorlift {

class MapLocation {
 public:
  // Restores every storage to the device it was saved from.
  MapLocation() = default;

  // Comma-separated rules, each FROM=TO or a bare device that takes all the rest:
  // "cuda:0", "cuda:1=cpu", "cuda=cuda:0,cpu". Throws `invalid_argument` on anything else.
  MapLocation(std::string_view rules);  // NOLINT(*-explicit-*): written as a string in options.

  MapLocation(const char* rules)  // NOLINT(*-explicit-*)
      : MapLocation(std::string_view(rules)) {}

  MapLocation(const std::string& rules)  // NOLINT(*-explicit-*)
      : MapLocation(std::string_view(rules)) {}

  // `from` with an index matches that device, and wins over a bare type, which matches them all.
  void add_rule(std::string_view from, std::string_view to);

  std::string resolve(std::string_view saved) const;

  // True if there are FROM=TO rules and none matches any of `saved`: most likely a mistake.
  bool misses_all(const std::vector<std::string>& saved) const;

 private:
  std::optional<std::string> match(std::string_view saved) const;

  std::vector<std::pair<std::string, std::string>> rules_;
  std::optional<std::string> rest_;
};

}  // namespace tensorlift
