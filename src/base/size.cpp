#include <algorithm>
#include <cmath>

#include "base/bytes.h"
#include "base/text.h"
#include "platform/number.h"
#include "tensorlift/options.h"

namespace tensorlift {
namespace {

// The bytes in one `unit`, or zero if it is not a unit.
double unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const std::size_t power = std::string_view("kmgt").find(unit.front());
  unit.remove_prefix(1);
  if (power == std::string_view::npos || (unit != "b" && unit != "ib")) return 0;
  return std::pow(unit == "b" ? 1000.0 : 1024.0, static_cast<double>(power + 1));
}

}  // namespace

std::uint64_t parse_size(std::string_view text) {
  const std::string lower = lowercase(trim(text));
  const std::size_t digits = std::min(lower.find_first_not_of("0123456789."), lower.size());
  const std::optional<double> count = parse_real(std::string_view(lower).substr(0, digits));
  const double unit = unit_bytes(trim(std::string_view(lower).substr(digits)));
  const double size = count.value_or(0) * unit;
  if (!count || unit == 0 || size >= static_cast<double>(kMaxSize)) {
    fail(ErrorKind::invalid_argument,
         "{} is not a size; give bytes, or a number with a unit such as 256MiB or 1GB",
         quote(text));
  }
  return static_cast<std::uint64_t>(size);
}

}  // namespace tensorlift
