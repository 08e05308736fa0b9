// Lays out a zip archive of stored records, aligned as torch aligns them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "sink/output_file.h"

namespace tensorlift {

// Borrows its file.
class ZipWriter {
 public:
  explicit ZipWriter(const OutputFile& file) : file_(file) {}

  // Writes a record.
  void add(std::string name, std::string_view bytes);

  // Leaves room for a record that the caller writes. Returns its number.
  std::size_t reserve(std::string name, std::uint64_t size_bytes);

  std::uint64_t data_offset(std::size_t record) const { return records_[record].data_offset; }

  void set_crc(std::size_t record, std::uint32_t crc) { records_[record].crc = crc; }

  // Writes the headers and the directory.
  void finish() const;

 private:
  struct Entry {
    std::string name;
    std::uint64_t header_offset;
    std::uint64_t data_offset;
    std::uint64_t size_bytes;
    std::uint32_t crc = 0;
  };

  const OutputFile& file_;
  std::vector<Entry> records_;
  std::uint64_t end_ = 0;
};

}  // namespace tensorlift
