// The CRC-32 of zip archives.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorlift {

// The checksum of the bytes that gave `crc`, followed by `bytes`. Start from zero.
std::uint32_t crc32_update(std::uint32_t crc, std::span<const std::byte> bytes);

// The checksum of two runs of bytes, one after the other, from the checksum of each.
std::uint32_t crc32_join(std::uint32_t first, std::uint32_t second, std::size_t second_bytes);

// Throws `corrupt` if the two differ.
void check_crc32(std::uint32_t expected, std::uint32_t found);

}  // namespace tensorlift
