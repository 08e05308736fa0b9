// What reading a file comes to on every system. platform/posix and platform/windows derive from
// it, and define `open_file`, `open_shard` and `open_descriptor`.
#pragma once

#include <atomic>

#include "tensorlift/source.h"

namespace tensorlift {

// Tells one state of a file from the next.
struct FileStamp {
  std::uint64_t size_bytes;
  std::uint64_t written;  // In the system's own units.

  bool operator==(const FileStamp&) const = default;
};

// The bytes of a regular file from `start` on. The private methods take offsets in the whole file.
class FileSource : public Source {
 public:
  FileSource(FileStamp opened, std::uint64_t start, std::string name);

  std::uint64_t size() const final { return file_bytes() - start_; }

  void read_at(std::uint64_t offset, std::span<std::byte> out) const final;
  bool is_cold(std::uint64_t offset, std::uint64_t size_bytes) const final;
  bool read_direct(std::uint64_t offset, std::span<std::byte> out) const final;
  void check_unchanged() const final;
  std::shared_ptr<std::byte> map() const final;
  std::shared_ptr<std::byte> map_part(std::uint64_t offset, std::uint64_t size_bytes,
                                      bool is_writable) const final;

  // Since it was opened, even if reads still give the old bytes.
  bool has_changed() const { return stamp() != opened_; }

 protected:
  std::uint64_t file_bytes() const { return opened_.size_bytes; }

  bool has_changed_size() const { return stamp().size_bytes != opened_.size_bytes; }

 private:
  virtual FileStamp stamp() const = 0;

  // The count of bytes read, which is zero at the end of the file. Throws `io`.
  virtual std::size_t read_some(std::uint64_t file_offset, std::span<std::byte> out) const = 0;

  // The same past the cache, but zero for any failure.
  virtual std::size_t read_some_direct(std::uint64_t file_offset,
                                       std::span<std::byte> out) const = 0;

  virtual bool prefers_direct(std::uint64_t file_offset, std::uint64_t size_bytes) const = 0;

  // Copy-on-write or read-only; or null.
  virtual std::shared_ptr<std::byte> map_range(std::uint64_t file_offset, std::uint64_t size_bytes,
                                               bool is_writable) const = 0;

  // The whole file as it was before a writer got in, if one has.
  virtual std::shared_ptr<const std::byte> preserved_copy() const { return nullptr; }

  // Whether reads give the bytes that the file had when it was opened, whatever its stamp says.
  virtual bool is_preserved_since_open() const { return false; }

  FileStamp opened_;
  std::uint64_t start_;
  mutable std::atomic<bool> direct_refused_;
};

// As `open_file`, for one of what may be thousands. Where the process is short of descriptors the
// result holds none, and opens the path for each read. That throws unless it is the same file, as
// it was. Such a source cannot be preserved.
std::shared_ptr<Source> open_shard(const std::filesystem::path& path);

// Where `Source::map` has mapped that file, in so far as emptying it would do those bytes harm.
std::vector<std::span<std::byte>> own_mappings_of(const std::filesystem::path& path);

// A file name that is unlikely to be taken.
std::string temporary_name();

}  // namespace tensorlift
