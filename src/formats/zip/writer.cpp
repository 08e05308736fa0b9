#include "formats/zip/writer.h"

#include <algorithm>

#include "base/bytes.h"
#include "base/crc32.h"
#include "formats/zip/archive.h"

namespace tensorlift {
namespace {

using U16 = std::uint16_t;
using U32 = std::uint32_t;
using U64 = std::uint64_t;

constexpr U64 kAlignment = 64;
constexpr U64 kWide = 0xffffffff;  // From here on, a value goes in a ZIP64 block.
constexpr U16 kVersion = 45;       // 4.5, the first with ZIP64.
constexpr U16 kFirstDate = 0x21;   // 1980-01-01, so that equal contents give equal files.
constexpr std::size_t kBlockHeaderBytes = 4;

template <class... Fields>
void append(std::string& out, Fields... fields) {
  (out.append(reinterpret_cast<const char*>(&fields), sizeof fields), ...);
}

U32 narrow(U64 value) {
  return static_cast<U32>(std::min(value, kWide));
}

std::string zip64_block(U64 size_bytes, U64 header_offset) {
  std::string fields;
  if (size_bytes >= kWide) append(fields, size_bytes, size_bytes);
  if (header_offset >= kWide) append(fields, header_offset);
  std::string block;
  if (!fields.empty()) append(block, U16{1}, static_cast<U16>(fields.size()));
  return block + fields;
}

// What a local header and a directory entry have in common.
void append_description(std::string& out, U32 crc, U64 size_bytes, std::size_t name_bytes,
                        std::size_t extra_bytes) {
  append(out, kVersion, U16{0}, U16{0}, U16{0}, kFirstDate, crc, narrow(size_bytes),
         narrow(size_bytes), static_cast<U16>(name_bytes), static_cast<U16>(extra_bytes));
}

void append_end(std::string& out, U64 count, U64 directory_offset) {
  const U64 directory_bytes = out.size();
  out += "PK\6\6";
  append(out, U64{44}, kVersion, kVersion, U32{0}, U32{0}, count, count, directory_bytes,
         directory_offset);
  out += "PK\6\7";
  append(out, U32{0}, directory_offset + directory_bytes, U32{1});
  const auto short_count = static_cast<U16>(std::min<U64>(count, 0xffff));
  out += "PK\5\6";
  append(out, U16{0}, U16{0}, short_count, short_count, narrow(directory_bytes),
         narrow(directory_offset), U16{0});
}

}  // namespace

void ZipWriter::add(std::string name, std::string_view bytes) {
  const std::size_t record = reserve(std::move(name), bytes.size());
  file_.write_at(data_offset(record), bytes_of(bytes));
  set_crc(record, crc32_update(0, bytes_of(bytes)));
}

std::size_t ZipWriter::reserve(std::string name, U64 size_bytes) {
  const U64 header_bytes =
      kZipLocalHeaderBytes + name.size() + zip64_block(size_bytes, 0).size() + kBlockHeaderBytes;
  records_.push_back(
      {std::move(name), end_, round_up(end_ + header_bytes, kAlignment), size_bytes});
  end_ = records_.back().data_offset + size_bytes;
  return records_.size() - 1;
}

void ZipWriter::finish() const {
  std::string directory;
  for (const Entry& record : records_) {
    const U64 extra_bytes =
        record.data_offset - record.header_offset - kZipLocalHeaderBytes - record.name.size();
    std::string extra = zip64_block(record.size_bytes, 0) + "FB";  // torch's name for padding.
    append(extra, static_cast<U16>(extra_bytes - extra.size() - sizeof(U16)));
    extra.resize(extra_bytes);
    std::string header(kZipSignature);
    append_description(header, record.crc, record.size_bytes, record.name.size(), extra.size());
    file_.write_at(record.header_offset, bytes_of(header.append(record.name).append(extra)));

    extra = zip64_block(record.size_bytes, record.header_offset);
    directory += "PK\1\2";
    append(directory, kVersion);
    append_description(directory, record.crc, record.size_bytes, record.name.size(), extra.size());
    append(directory, U16{0}, U16{0}, U16{0}, U32{0}, narrow(record.header_offset));
    directory.append(record.name).append(extra);
  }
  append_end(directory, records_.size(), end_);
  file_.write_at(end_, bytes_of(directory));
}

}  // namespace tensorlift
