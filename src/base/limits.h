// The limits on what a file may ask for. docs/security.md states them for users.
#pragma once

#include <cstdint>

namespace tensorlift::limits {

inline constexpr std::uint64_t kJsonBytes = 100'000'000;  // As the safetensors library.
inline constexpr std::uint64_t kJsonDepth = 64;
inline constexpr std::uint64_t kZipDirectoryBytes = std::uint64_t{512} << 20;
inline constexpr std::uint64_t kRecords = 4'000'000;
inline constexpr std::uint64_t kShards = 100'000;
inline constexpr std::uint64_t kChunks = 65'536;     // Of one tensor in a distributed checkpoint.
inline constexpr std::uint64_t kLevelChunks = 1024;  // That each is level with, on average.
inline constexpr std::uint64_t kPickleBytes = std::uint64_t{2} << 30;
inline constexpr std::uint64_t kPickleValues = std::uint64_t{1} << 25;
inline constexpr std::uint64_t kTupleDepth = 1000;
inline constexpr std::uint64_t kRank = 64;
inline constexpr std::uint64_t kLocations = 4096;
inline constexpr std::uint64_t kKeyBytes = 1024;  // Of a storage key or a device tag.
inline constexpr std::uint64_t kNameBytes = std::uint64_t{256} << 20;

// Records other than storages are inflated into RAM: to this many bytes in all, plus this many
// times the size of their archive.
inline constexpr std::uint64_t kInflateFreeBytes = std::uint64_t{64} << 20;
inline constexpr std::uint64_t kInflateRatio = 32;

// Values that a pickle may have hashed or copied: this many, plus this many for each of its bytes.
inline constexpr std::uint64_t kReuseFreeValues = std::uint64_t{1} << 24;
inline constexpr std::uint64_t kReuseRatio = 32;

}  // namespace tensorlift::limits
