#include "support/zip_writer.h"

#include <zlib.h>

namespace tensorlift::test {
namespace {

constexpr std::uint64_t kMax32 = 0xffffffff;

std::string u16(std::uint64_t value) {
  return little_endian(value, 2);
}

std::string u32(std::uint64_t value) {
  return little_endian(value, 4);
}

std::string u64(std::uint64_t value) {
  return little_endian(value, 8);
}

uLong crc_of(const std::string& data, uLong before = 0) {
  return crc32_z(before, reinterpret_cast<const Bytef*>(data.data()), data.size());
}

uLong crc_of_zeros(std::uint64_t count) {
  if (count == 0) return 0;
  const uLong half = crc_of_zeros(count / 2);
  // In two steps, since a length has only 32 bits on Windows.
  const uLong shifted = crc32_combine(half, 0, static_cast<z_off_t>(count / 4));
  const uLong even = crc32_combine(shifted, half, static_cast<z_off_t>((count / 2) - (count / 4)));
  return crc_of(std::string(count % 2, '\0'), even);
}

std::string raw_deflate(const std::string& data) {
  uLongf size = compressBound(static_cast<uLong>(data.size()));
  std::string packed(size, '\0');
  compress2(reinterpret_cast<Bytef*>(packed.data()), &size,
            reinterpret_cast<const Bytef*>(data.data()), static_cast<uLong>(data.size()),
            Z_BEST_SPEED);
  return packed.substr(2, size - 6);  // Without zlib's header and checksum.
}

std::string end_records(std::uint64_t count, std::uint64_t offset, std::uint64_t size, bool wide) {
  std::string records;
  if (wide) {
    records += "PK\6\6" + u64(44) + u16(45) + u16(45) + u32(0) + u32(0) + u64(count) + u64(count) +
               u64(size) + u64(offset);
    records += "PK\6\7" + u32(0) + u64(offset + size) + u32(1);
    count = size = offset = kMax32;
  }
  return records + "PK\5\6" + u32(0) + u16(count) + u16(count) + u32(size) + u32(offset) + u16(0);
}

}  // namespace

std::string little_endian(std::uint64_t value, std::size_t size_bytes) {
  std::string bytes;
  for (; bytes.size() < size_bytes; value >>= 8) bytes += static_cast<char>(value);
  return bytes;
}

SparseBytes write_sparse_zip(const std::vector<Member>& members, const ZipStyle& style) {
  SparseBytes runs;
  std::string directory;
  std::uint64_t offset = 0;
  for (const auto& [name, data, zeros] : members) {
    const std::string stored = style.deflate ? raw_deflate(data) : data;
    const std::uint64_t size = zeros + data.size();
    const std::uint64_t stored_size = zeros + stored.size();
    const bool wide = style.zip64 || offset + size >= kMax32;
    const std::string crc = u32(style.checksums ? crc_of(data, crc_of_zeros(zeros)) : 0);
    // The version, the flag for a data descriptor, the method and the time.
    const std::string common = u16(45) + u16(8) + u16(style.deflate ? 8 : 0) + u32(0);

    const std::size_t gap = (0 - (offset + 34 + name.size())) % 64;
    const std::string padding = style.aligned ? "FB" + u16(gap) + std::string(gap, 'Z') : "";
    runs[offset] = "PK\3\4" + common + std::string(12, '\0') + u16(name.size()) +
                   u16(padding.size()) + name + padding;

    const std::string extra =
        wide ? u16(1) + u16(24) + u64(size) + u64(stored_size) + u64(offset) : "";
    const auto narrow = [&](std::uint64_t value) { return u32(wide ? kMax32 : value); };
    directory += "PK\1\2" + u16(45) + common + crc + narrow(stored_size) + narrow(size) +
                 u16(name.size()) + u16(extra.size()) + std::string(10, '\0') + narrow(offset) +
                 name + extra;

    offset += runs[offset].size() + zeros;
    const std::size_t width = size >= kMax32 ? 8 : 4;
    runs[offset] =
        stored + "PK\7\10" + crc + little_endian(stored_size, width) + little_endian(size, width);
    offset += runs[offset].size();
  }
  const bool wide = style.zip64 || offset >= kMax32 || members.size() >= 0xffff;
  runs[offset] = directory + end_records(members.size(), offset, directory.size(), wide);
  return runs;
}

std::string write_zip(const std::vector<Member>& members, const ZipStyle& style) {
  std::string bytes;
  for (const auto& [offset, run] : write_sparse_zip(members, style)) {
    bytes.resize(offset);
    bytes += run;
  }
  return bytes;
}

}  // namespace tensorlift::test
