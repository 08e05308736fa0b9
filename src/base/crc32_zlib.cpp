// For builds without libdeflate, whose CRC-32 is faster.
#include <zlib.h>

#include "base/crc32.h"

namespace tensorlift {

std::uint32_t crc32_update(std::uint32_t crc, std::span<const std::byte> bytes) {
  if (bytes.empty()) return crc;  // zlib takes a null pointer as a request for the initial value.
  return static_cast<std::uint32_t>(
      crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

}  // namespace tensorlift
