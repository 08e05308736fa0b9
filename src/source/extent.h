// A run of bytes in a source, perhaps deflated, and how to read it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "tensorlift/source.h"

struct z_stream_s;

namespace tensorlift {

struct Extent {
  const Source* source = nullptr;  // Owned by the manifest.
  std::uint64_t file_offset = 0;
  std::uint64_t stored_bytes = 0;
  std::uint64_t size_bytes = 0;  // After inflation.
  std::optional<std::uint32_t> crc{};
  bool deflated = false;

  static Extent plain(const Source& source, std::uint64_t file_offset, std::uint64_t size_bytes) {
    return {&source, file_offset, size_bytes, size_bytes};
  }

  std::uint64_t end_offset() const { return file_offset + stored_bytes; }
};

// All of an extent, inflated, in memory. The caller has checked that its size is reasonable.
std::string read_extent(const Extent& extent, bool verify);

// Streams a deflated extent from its start.
class Inflater {
 public:
  // What an Inflater allocates: its input buffer, and zlib's window and tables.
  static constexpr std::size_t kMemoryBytes = std::size_t{80} << 10;

  explicit Inflater(const Extent& extent);
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater();

  // Fills `out` with the next bytes, or throws.
  void read(std::span<std::byte> out);

 private:
  Extent extent_;
  std::uint64_t consumed_bytes_ = 0;
  std::string input_;
  std::unique_ptr<z_stream_s> stream_;
};

}  // namespace tensorlift
