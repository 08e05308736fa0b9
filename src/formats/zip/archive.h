// The directory of a zip archive, with ZIP64, as PKWARE's APPNOTE lays it out.
#pragma once

#include <cstdint>
#include <memory_resource>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/thread_pool.h"
#include "base/warm_heap.h"
#include "source/extent.h"

namespace tensorlift {

inline constexpr std::string_view kZipSignature = "PK\3\4";
inline constexpr std::size_t kZipLocalHeaderBytes = 30;

struct ZipMember {
  std::string_view name;
  std::string_view key;  // The name in lower case, with forward slashes.
  std::uint64_t header_offset = 0;
  std::uint64_t next_offset = 0;  // Where the next member, or the directory, begins.
  std::uint64_t stored_bytes = 0;
  std::uint64_t size_bytes = 0;
  std::uint32_t crc = 0;
  std::uint16_t method = 0;
  bool encrypted = false;
  bool repeated = false;
};

// Borrows its source.
class ZipArchive {
 public:
  explicit ZipArchive(const Source& source);
  ZipArchive(const ZipArchive&) = delete;
  ZipArchive& operator=(const ZipArchive&) = delete;
  ~ZipArchive() = default;

  const Source& source() const { return source_; }

  const std::vector<ZipMember>& members() const { return members_; }

  // Null if there is none. It is quickest for the member that follows `previous`.
  const ZipMember* find(std::string_view key, const ZipMember* previous = nullptr) const;

  // Where the member's data lies. Reads its local header, unless that has been read ahead.
  Extent locate(const ZipMember& member) const;

  // Throws unless the member's local header gives the name that the directory does.
  void check_name(const ZipMember& member) const;

 private:
  void read_members(std::uint64_t count);
  void bound_members(std::uint64_t directory_offset);
  std::uint32_t read_header_bytes(const ZipMember& member) const;
  void read_headers_ahead();

  const Source& source_;
  std::optional<WarmHeap> heap_;
  std::string directory_;
  std::string keys_;
  std::vector<ZipMember> members_;
  std::pmr::monotonic_buffer_resource nodes_;
  std::pmr::unordered_map<std::string_view, std::size_t> by_key_{&nodes_};
  std::vector<std::atomic<std::uint32_t>> header_bytes_;  // Zero until it has been read ahead.
  std::optional<BackgroundTask> reading_ahead_;
};

}  // namespace tensorlift
