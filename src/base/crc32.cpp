#include "base/crc32.h"

#include <zlib.h>

#include "base/fail.h"

namespace tensorlift {

std::uint32_t crc32_join(std::uint32_t first, std::uint32_t second, std::size_t second_bytes) {
  // zlib's lengths have 32 bits on Windows. Joining a zero only shifts, so it can go in steps.
  constexpr z_off_t kStepBytes = z_off_t{1} << 30;
  uLong shifted = first;
  for (; second_bytes > kStepBytes; second_bytes -= kStepBytes) {
    shifted = crc32_combine(shifted, 0, kStepBytes);
  }
  return static_cast<std::uint32_t>(
      crc32_combine(shifted, second, static_cast<z_off_t>(second_bytes)));
}

void check_crc32(std::uint32_t expected, std::uint32_t found) {
  if (expected == found) return;
  corrupt(
      "failed its checksum (CRC-32 {:08x}, expected {:08x}); the file is damaged, so download or "
      "copy it again",
      found, expected);
}

}  // namespace tensorlift
