#include <libdeflate.h>

#include "base/crc32.h"
#include "platform/library.h"

namespace tensorlift {
namespace {

// Before 1.20, libdeflate multiplies 128 bits at a time. ISA-L is then up to four times as fast,
// but distributions have it only as a shared library, which a wheel must not need.
constexpr bool kIsLibdeflateWide = LIBDEFLATE_VERSION_MAJOR > 1 || LIBDEFLATE_VERSION_MINOR >= 20;

using IsalCrc = std::uint32_t (*)(std::uint32_t, const unsigned char*, std::uint64_t);

IsalCrc find_isal() noexcept {
  try {
    if (isal_library_name() == nullptr) return nullptr;
    return reinterpret_cast<IsalCrc>(SharedLibrary(isal_library_name()).symbol("crc32_gzip_refl"));
  } catch (...) {
    return nullptr;
  }
}

// Not on first use: a fork during that would leave the child waiting for it forever.
const IsalCrc kIsalCrc = kIsLibdeflateWide ? nullptr : find_isal();

}  // namespace

std::uint32_t crc32_update(std::uint32_t crc, std::span<const std::byte> bytes) {
  if (bytes.empty()) return crc;  // libdeflate takes a null pointer as a request for a zero.
  const auto* data = reinterpret_cast<const unsigned char*>(bytes.data());
  return kIsalCrc != nullptr ? kIsalCrc(crc, data, bytes.size())
                             : libdeflate_crc32(crc, data, bytes.size());
}

}  // namespace tensorlift
