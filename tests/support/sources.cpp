#include "support/sources.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include "source/file_source.h"
#include "tensorlift/error.h"

namespace tensorlift::test {

std::uint64_t SpySource::size() const {
  return runs_.rbegin()->first + runs_.rbegin()->second.size();
}

void SpySource::read_at(std::uint64_t offset, std::span<std::byte> out) const {
  ASSERT_TRUE(offset <= size() && out.size() <= size() - offset)
      << "a read of " << out.size() << " bytes at " << offset << " from a source of " << size();
  const std::uint64_t number = ++reads;
  read_bytes += out.size();
  if (before_read) before_read(number, offset);
  if (out.empty()) return;
  std::memset(out.data(), 0, out.size());
  for (const auto& [start, run] : runs_) {
    const std::uint64_t begin = std::max(start, offset);
    const std::uint64_t end = std::min(start + run.size(), offset + out.size());
    if (begin < end) std::memcpy(&out[begin - offset], &run[begin - start], end - begin);
  }
}

void SpySource::fail_read(std::uint64_t failing) {
  reads = 0;
  before_read = [failing](std::uint64_t number, std::uint64_t /*offset*/) {
    if (number == failing) throw Error(ErrorKind::io, "the disk broke", EIO);
  };
}

Spied::Spied(const Arrays& arrays, Layout layout)
    : source(std::make_shared<SpySource>(write_checkpoint(arrays, layout))),
      checkpoint(Checkpoint::open(source)) {
  source->reads = 0;
  source->read_bytes = 0;
}

Checkpoint open_bytes(const std::string& bytes, const OpenOptions& options) {
  return Checkpoint::open(std::make_shared<SpySource>(bytes), options);
}

Checkpoint open_arrays(const Arrays& arrays, Layout layout) {
  return open_bytes(write_checkpoint(arrays, layout));
}

TempFolder::TempFolder() : path_(testing::TempDir() + temporary_name()) {
  std::filesystem::create_directory(path_);
}

TempFolder::~TempFolder() {
  std::filesystem::remove_all(path_);
}

std::string TempFolder::write(const std::string& name, const std::string& bytes) const {
  return write_sparse(name, {{0, bytes}});
}

std::string TempFolder::write_sparse(const std::string& name, const SparseBytes& runs) const {
  std::ofstream file(path_ / name, std::ios::binary);
  for (const auto& [offset, run] : runs) file.seekp(static_cast<std::streamoff>(offset)) << run;
  EXPECT_TRUE(file.flush()) << "cannot write " << path_ / name;
  return (path_ / name).string();
}

}  // namespace tensorlift::test
