#include <libdeflate.h>

#include "base/crc32.h"

namespace tensorlift {

std::uint32_t crc32_update(std::uint32_t crc, std::span<const std::byte> bytes) {
  // libdeflate takes a null pointer as a request for the initial value.
  return bytes.empty() ? crc : libdeflate_crc32(crc, bytes.data(), bytes.size());
}

}  // namespace tensorlift
