// Where a checkpoint's bytes come from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace tensorlift {

// The alignment of the offset, the size and the memory of a direct read.
inline constexpr std::size_t kDirectAlignment = 4096;

// A run of bytes of fixed size. Any thread may call any method, several at once; reads block.
// Derive from it to load from anywhere: `size` and `read_at` are enough.
class Source {
 public:
  explicit Source(std::string name) : name_(std::move(name)) {}

  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  // What error messages call this source.
  const std::string& name() const { return name_; }

  virtual std::uint64_t size() const = 0;

  // Fills all of `out`, or throws. The library asks only for ranges inside `size()`.
  virtual void read_at(std::uint64_t offset, std::span<std::byte> out) const = 0;

  // True where seeking is costly. The engine then reads on one thread, in order for each device.
  virtual bool is_sequential() const { return false; }

  // True where each read is a request over a network. The engine then makes few, large reads, and
  // more at once than there are CPUs.
  virtual bool is_remote() const { return false; }

  // Announces reads of at most 256 bytes at these ascending offsets, one after the other.
  virtual void expect_small_reads(const std::vector<std::uint64_t>& /*offsets*/) const {}

  // True if `read_direct` would serve this range faster than `read_at`.
  virtual bool is_cold(std::uint64_t /*offset*/, std::uint64_t /*size_bytes*/) const {
    return false;
  }

  // Reads past the page cache. The arguments are aligned to kDirectAlignment, and only the part of
  // `out` that lies inside `size()` is filled. False means refused: use `read_at`.
  virtual bool read_direct(std::uint64_t /*offset*/, std::span<std::byte> /*out*/) const {
    return false;
  }

  // Throws if the bytes are known to have changed since the source was opened.
  virtual void check_unchanged() const {}

  // A lazy, private, writable mapping of all the bytes, which outlives the source; or null.
  virtual std::shared_ptr<std::byte> map() const { return nullptr; }

  // While the result lives, reads give today's bytes even if the file is rewritten. Null if this
  // user could rewrite the source unnoticed. On Windows, writers are refused instead.
  virtual std::shared_ptr<void> preserve() const { return nullptr; }

  // As `map`, for a range. Unless `is_writable`, writing to it may end the process. Windows charges
  // a writable mapping in full to its commit limit, and a read-only one not at all.
  virtual std::shared_ptr<std::byte> map_part(std::uint64_t offset, std::uint64_t /*size_bytes*/,
                                              bool /*is_writable*/) const {
    const std::shared_ptr<std::byte> whole = map();
    return whole ? std::shared_ptr<std::byte>(whole, whole.get() + offset) : nullptr;
  }

 private:
  std::string name_;
};

// Opens a file. A pipe is first copied to a temporary file.
std::shared_ptr<Source> open_file(const std::filesystem::path& path);

// The bytes of an open regular file from `start` on. The descriptor is duplicated, and its position
// is left alone. On Windows it is the value of a HANDLE, not a descriptor of the C runtime.
std::shared_ptr<Source> open_descriptor(int descriptor, std::uint64_t start, std::string name);

// Borrows `bytes`, which must outlive the source and every checkpoint opened from it.
std::shared_ptr<Source> open_memory(std::span<const std::byte> bytes,
                                    std::string name = "<memory>");

}  // namespace tensorlift
