// Writes zip archives as torch does, and as other tools do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace tensorlift::test {

// The low `size_bytes` bytes of `value`, least significant first.
std::string little_endian(std::uint64_t value, std::size_t size_bytes);

struct Member {
  std::string name;
  std::string data;
  std::uint64_t leading_zeros = 0;  // A hole in front of `data`. Not with `deflate`.
};

struct ZipStyle {
  bool deflate = false;
  bool zip64 = false;  // Even where 32 bits would do.
  bool checksums = true;
  bool aligned = true;
};

// Runs of bytes by their offset, with zeros between them.
using SparseBytes = std::map<std::uint64_t, std::string>;

SparseBytes write_sparse_zip(const std::vector<Member>& members, const ZipStyle& style = {});

std::string write_zip(const std::vector<Member>& members, const ZipStyle& style = {});

}  // namespace tensorlift::test
