// A file that is written once and then read, and leaves nothing behind.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "tensorlift/source.h"

namespace tensorlift {

// For one thread. The system removes the file when this and its source are gone.
class TemporaryFile {
 public:
  TemporaryFile() = default;
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  virtual ~TemporaryFile() = default;

  // Writes all of `bytes`, or throws.
  virtual void write_at(std::uint64_t offset, std::span<const std::byte> bytes) = 0;

  // What was written, from `start` on. No other call may follow.
  virtual std::shared_ptr<Source> into_source(std::uint64_t start, std::string name) = 0;
};

// A failure to create or write the file is an `io` error that begins with `action`.
std::unique_ptr<TemporaryFile> create_temporary_file(const std::filesystem::path& folder,
                                                     std::string action);

}  // namespace tensorlift
