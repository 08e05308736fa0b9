// A file being written, by any number of threads, at positions of their choice. Each folder of
// platform/ implements it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "tensorlift/source.h"

namespace tensorlift {

// Every error names the file.
class OutputFile {
 public:
  OutputFile() = default;
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  virtual ~OutputFile() = default;

  // Writes all of `bytes`, or throws.
  virtual void write_at(std::uint64_t offset, std::span<const std::byte> bytes) const = 0;

  // What has been written so far.
  virtual std::shared_ptr<Source> read_back() const = 0;

  // Makes a replacement durable, then gives it its name in one step. Does nothing to other files.
  // No other call may follow.
  virtual void commit() = 0;
};

// A new file that takes the place, and the permissions, of `path` when it is committed. Until then
// `path` is untouched, and the new file vanishes if it is destroyed.
std::unique_ptr<OutputFile> replace_file(const std::filesystem::path& path);

// Writes to an open regular file. The descriptor is taken as `open_descriptor` takes it.
std::unique_ptr<OutputFile> write_descriptor(int descriptor, std::string name);

}  // namespace tensorlift
