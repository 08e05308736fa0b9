// A file being written, by any number of threads, at positions of their choice. platform/posix and
// platform/windows implement it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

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

  // For several replacements that are committed together. `flush` does the slow part of a commit
  // ahead of it. `set_aside` also keeps the file under a hidden name, which outlives a killed
  // process, and frees its descriptor where those are scarce. Only these and `commit` may follow.
  virtual void flush() {}

  virtual void set_aside() {}

  // The name that `set_aside` gives it, without its folder.
  virtual std::string hidden_name() const { return {}; }

  // A file that was set aside stays under that name if it is destroyed before its commit.
  virtual void keep() {}

  // Makes a replacement durable, then gives it its name in one step. Does nothing to other files.
  // No other call may follow.
  virtual void commit() = 0;
};

// A new file that takes the place, and the permissions, of `path` when it is committed. Until then
// `path` is untouched, and the new file vanishes if it is destroyed. A symbolic link is followed,
// even to a file that does not exist yet. If there is none, the permissions are those of `like`.
std::unique_ptr<OutputFile> replace_file(const std::filesystem::path& path,
                                         const std::filesystem::path& like = {});

// Writes to an open regular file. The descriptor is taken as `open_descriptor` takes it.
std::unique_ptr<OutputFile> write_descriptor(int descriptor, std::string name);

// Of a symbolic link, it removes the link.
void remove_file(const std::filesystem::path& path);

// Equal for all the names of one file. Empty unless `path` leads to a regular file.
using FileId = std::pair<std::uint64_t, std::uint64_t>;
std::optional<FileId> identify_file(const std::filesystem::path& path);

// Other callers for that folder, in any process, wait until this thread drops the result; but for
// no longer than this, since the lock may be another program's. Some file systems have no locks.
inline constexpr int kMostLockMilliseconds = 10'000;
std::shared_ptr<void> lock_folder(const std::filesystem::path& folder);

// Ctrl-C, and other polite requests to end the process, wait until this thread drops the result.
// Except on Windows, that holds unless another thread of the program takes the signal.
std::shared_ptr<void> defer_interrupts();

}  // namespace tensorlift
