#include "platform/number.h"

#include <clocale>
#include <cstdlib>
#include <string>
#if __has_include(<xlocale.h>)
#include <xlocale.h>
#endif

namespace tensorlift {

std::optional<double> parse_real(std::string_view text) {
  // strtod would also take hexadecimal, and leading space.
  if (text.empty() || text.find_first_of("xX \t\n\v\f\r") != std::string_view::npos) {
    return std::nullopt;
  }
  const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  if (plain == nullptr) return std::nullopt;
  const std::string terminated(text);
  char* end = nullptr;
  const double value = strtod_l(terminated.c_str(), &end, plain);
  freelocale(plain);
  if (end != terminated.c_str() + terminated.size()) return std::nullopt;
  return value;
}

}  // namespace tensorlift
