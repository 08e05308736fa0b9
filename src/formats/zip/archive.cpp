#include "formats/zip/archive.h"

#include <algorithm>
#include <array>
#include <optional>

#include "base/limits.h"
#include "base/text.h"
#include "formats/zip/diagnosis.h"
#include "source/cursor.h"

namespace tensorlift {
namespace {

using U16 = std::uint16_t;
using U32 = std::uint32_t;
using U64 = std::uint64_t;

constexpr std::size_t kEndBytes = 22;
constexpr std::size_t kLocatorBytes = 20;
constexpr std::size_t kEnd64Bytes = 56;
constexpr std::size_t kEntryBytes = 46;
constexpr U16 kStored = 0;
constexpr U16 kDeflated = 8;
constexpr U64 kBestDeflateRatio = 1032;  // Two bits can stand for 258 bytes.

// About what a member's storage, tensor and pickled values take in a manifest.
constexpr U64 kMetadataBytes = 1024;
constexpr U64 kMostWarmed = 65536;
constexpr std::size_t kLeastReadAhead = 2048;  // Fewer headers are not worth a thread.

struct Directory {
  U64 count;
  U64 size_bytes;
  U64 offset;
};

// The offset of the end record, looking at the last `window` bytes only.
std::optional<U64> find_end(const Source& source, U64 window) {
  const U64 size = std::min(window, source.size());
  if (size < kEndBytes) return std::nullopt;
  const std::string tail = read_range(source, source.size() - size, size, "the zip directory");
  const std::size_t found = tail.rfind("PK\5\6", size - kEndBytes);
  if (found == std::string::npos) return std::nullopt;
  return source.size() - size + found;
}

// The last archive's offsets count from its own start. Where those before it have the same layout,
// they lead to the first one's directory, and that archive would pass for the whole file.
// `claimed` is where the last archive says that a record lies, and `actual` is where it does.
void refuse_concatenation(const Source& source, U64 claimed, U64 actual) {
  if (claimed >= actual || actual - claimed < kEndBytes) return;
  const std::string seam = read_range(source, actual - claimed - kEndBytes,
                                      kEndBytes + kZipSignature.size(), "the zip directory");
  if (seam.starts_with("PK\5\6") && seam.ends_with(kZipSignature)) {
    fail(ErrorKind::unsupported,
         "this is several zip archives in a row, as one file of a distributed checkpoint "
         "(torch.distributed.checkpoint) is; none of them is the whole");
  }
}

Directory find_directory(const Source& source) {
  auto end_offset = find_end(source, kEndBytes);
  if (!end_offset) end_offset = find_end(source, kEndBytes + 0xffff);  // After it, a comment.
  if (!end_offset) diagnose_cut_zip(source);
  const std::string end = read_range(source, *end_offset, kEndBytes, "the zip directory");
  const Directory narrow{field<U16>(end, 10), field<U32>(end, 12), field<U32>(end, 16)};
  if (*end_offset < kLocatorBytes) return narrow;
  const std::string locator =
      read_range(source, *end_offset - kLocatorBytes, kLocatorBytes, "the zip directory");
  if (!locator.starts_with("PK\6\7")) {
    refuse_concatenation(source, narrow.offset + narrow.size_bytes, *end_offset);
    return narrow;
  }
  if (*end_offset >= kLocatorBytes + kEnd64Bytes) {
    refuse_concatenation(source, field<U64>(locator, 8), *end_offset - kLocatorBytes - kEnd64Bytes);
  }
  const std::string end64 =
      read_range(source, field<U64>(locator, 8), kEnd64Bytes, "the zip directory");
  if (!end64.starts_with("PK\6\6")) corrupt("the ZIP64 directory is not where the archive says");
  return {field<U64>(end64, 32), field<U64>(end64, 40), field<U64>(end64, 48)};
}

// The ZIP64 block holds, in this order, the fields that did not fit in 32 bits.
void widen(ZipMember& member, std::string_view extra) {
  while (extra.size() >= 4) {
    const U16 id = field<U16>(extra, 0);
    std::string_view block = extra.substr(4, field<U16>(extra, 2));
    extra.remove_prefix(4 + block.size());
    if (id != 1) continue;
    for (U64* value : {&member.size_bytes, &member.stored_bytes, &member.header_offset}) {
      if (*value != 0xffffffff) continue;
      if (block.size() < sizeof(U64)) corrupt("record {} lacks a ZIP64 field", quote(member.name));
      *value = field<U64>(block, 0);
      block.remove_prefix(sizeof(U64));
    }
    return;
  }
}

void check_readable(const ZipMember& member) {
  if (member.repeated) corrupt("the archive has two records named {}", quote(member.name));
  if (member.encrypted) {
    fail(ErrorKind::unsupported, "record {} is encrypted", quote(member.name));
  }
  if (member.method != kStored && member.method != kDeflated) {
    fail(ErrorKind::unsupported,
         "record {} uses zip compression method {}; zip it again with deflate, or uncompressed",
         quote(member.name), member.method);
  }
  if (member.method == kStored ? member.size_bytes != member.stored_bytes
                               : member.size_bytes / kBestDeflateRatio > member.stored_bytes) {
    corrupt("record {} cannot hold a size of {} bytes in {}", quote(member.name), member.size_bytes,
            member.stored_bytes);
  }
}

}  // namespace

ZipArchive::ZipArchive(const Source& source) : source_(source) {
  const Directory directory = find_directory(source);
  if (directory.size_bytes > limits::kZipDirectoryBytes || directory.count > limits::kRecords) {
    fail(ErrorKind::limit,
         "the zip directory lists {} records in {} bytes, over the limit of {} records or {} bytes",
         directory.count, directory.size_bytes, limits::kRecords, limits::kZipDirectoryBytes);
  }
  heap_.emplace(std::min({directory.count, source.size() / kEntryBytes, kMostWarmed}) *
                kMetadataBytes);
  directory_ = read_range(source, directory.offset, directory.size_bytes, "the zip directory");
  keys_ = lowercase(directory_);
  for (char& c : keys_) c = c == '\\' ? '/' : c;  // Unlike std::replace, this is vectorised.
  read_members(directory.count);
  bound_members(directory.offset);
  read_headers_ahead();
}

// While the caller parses the pickle. `locate` meets any failure again, and reports it.
void ZipArchive::read_headers_ahead() {
  if (members_.size() < kLeastReadAhead || source_.is_sequential() || source_.is_remote()) return;
  header_bytes_ = std::vector<std::atomic<U32>>(members_.size());
  reading_ahead_.emplace([this](const std::atomic<bool>& stopping) {
    try {
      for (std::size_t i = 0; i < members_.size() && !stopping; ++i) {
        header_bytes_[i].store(read_header_bytes(members_[i]), std::memory_order_relaxed);
      }
    } catch (...) {  // NOLINT(bugprone-empty-catch)
    }
  });
}

void ZipArchive::read_members(U64 count) {
  const U64 plausible = std::min<U64>(count, directory_.size() / kEntryBytes);
  members_.reserve(plausible);
  by_key_.reserve(plausible);
  for (std::string_view rest = directory_; members_.size() < count;) {
    if (rest.size() < kEntryBytes || !rest.starts_with("PK\1\2")) {
      corrupt("the zip directory is damaged at entry {} of {}", members_.size() + 1, count);
    }
    const std::size_t name_bytes = field<U16>(rest, 28);
    const std::size_t extra_bytes = field<U16>(rest, 30);
    const std::size_t entry_bytes = kEntryBytes + name_bytes + extra_bytes + field<U16>(rest, 32);
    if (entry_bytes > rest.size()) corrupt("the zip directory ends inside an entry");
    const std::size_t name_offset = directory_.size() - rest.size() + kEntryBytes;
    ZipMember member{.name = rest.substr(kEntryBytes, name_bytes),
                     .key = std::string_view(keys_).substr(name_offset, name_bytes),
                     .header_offset = field<U32>(rest, 42),
                     .stored_bytes = field<U32>(rest, 20),
                     .size_bytes = field<U32>(rest, 24),
                     .crc = field<U32>(rest, 16),
                     .method = field<U16>(rest, 10),
                     .encrypted = (field<U16>(rest, 8) & 1) != 0};
    widen(member, rest.substr(kEntryBytes + name_bytes, extra_bytes));
    const auto [known, is_new] = by_key_.try_emplace(member.key, members_.size());
    if (!is_new) member.repeated = members_[known->second].repeated = true;
    members_.push_back(member);
    rest.remove_prefix(entry_bytes);
  }
}

void ZipArchive::bound_members(U64 directory_offset) {
  std::vector<ZipMember*> in_file_order;
  in_file_order.reserve(members_.size());
  for (ZipMember& member : members_) in_file_order.push_back(&member);
  if (!std::ranges::is_sorted(members_, {}, &ZipMember::header_offset)) {
    std::ranges::sort(in_file_order, {}, &ZipMember::header_offset);
  }
  U64 next = directory_offset;
  for (auto member = in_file_order.rbegin(); member != in_file_order.rend(); ++member) {
    if ((*member)->header_offset >= next) {
      corrupt("record {} overlaps another record, or the zip directory", quote((*member)->name));
    }
    (*member)->next_offset = std::exchange(next, (*member)->header_offset);
  }
}

const ZipMember* ZipArchive::find(std::string_view key, const ZipMember* previous) const {
  const ZipMember* next =
      previous == nullptr || previous == &members_.back() ? nullptr : previous + 1;
  if (next != nullptr && next->key == key) return next;
  const auto found = by_key_.find(key);
  return found == by_key_.end() ? nullptr : &members_[found->second];
}

void ZipArchive::check_name(const ZipMember& member) const {
  const std::string header =
      read_range(source_, member.header_offset, kZipLocalHeaderBytes + member.name.size(),
                 "a record's header");
  if (field<U16>(header, 26) != member.name.size() || !header.ends_with(member.name)) {
    corrupt("the name of record {} is damaged; download or copy the file again",
            quote(member.name));
  }
}

U32 ZipArchive::read_header_bytes(const ZipMember& member) const {
  std::array<char, kZipLocalHeaderBytes> bytes{};
  require_range(source_, member.header_offset, bytes.size(), "a record's header");
  source_.read_at(member.header_offset, std::as_writable_bytes(std::span(bytes)));
  const std::string_view header(bytes.data(), bytes.size());
  if (!header.starts_with(kZipSignature)) {
    corrupt("the header of record {} is damaged; download or copy the file again",
            quote(member.name));
  }
  return U32{kZipLocalHeaderBytes} + field<U16>(header, 26) + field<U16>(header, 28);
}

Extent ZipArchive::locate(const ZipMember& member) const {
  check_readable(member);
  const auto position = static_cast<std::size_t>(&member - members_.data());
  const U32 known = header_bytes_.empty() ? 0 : header_bytes_[position].load();
  const U64 offset = member.header_offset + (known != 0 ? known : read_header_bytes(member));
  if (checked_add(offset, member.stored_bytes) > member.next_offset) {
    corrupt("record {}, of {} bytes at offset {}, overlaps what begins at offset {}",
            quote(member.name), member.stored_bytes, offset, member.next_offset);
  }
  // torch writes zero when it is told to compute no checksums.
  const auto crc = member.crc == 0 ? std::nullopt : std::optional(member.crc);
  return {&source_,          offset, member.stored_bytes,
          member.size_bytes, crc,    member.method == kDeflated};
}

}  // namespace tensorlift
