#include "base/crc32.h"

#include <libdeflate.h>
#include <zlib.h>

#include "base/fail.h"

namespace tensorlift {

std::uint32_t crc32_update(std::uint32_t crc, std::span<const std::byte> bytes) {
  // libdeflate takes a null pointer as a request for the initial value.
  return bytes.empty() ? crc : libdeflate_crc32(crc, bytes.data(), bytes.size());
}

std::uint32_t crc32_join(std::uint32_t first, std::uint32_t second, std::size_t second_bytes) {
  return static_cast<std::uint32_t>(
      crc32_combine(first, second, static_cast<z_off_t>(second_bytes)));
}

void check_crc32(std::uint32_t expected, std::uint32_t found) {
  if (expected == found) return;
  corrupt(
      "failed its checksum (CRC-32 {:08x}, expected {:08x}); the file is damaged, so download or "
      "copy it again",
      found, expected);
}

}  // namespace tensorlift
