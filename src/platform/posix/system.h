// What the POSIX layer asks of the system beneath it. linux/ answers for Linux. generic/ answers
// with POSIX alone, and macos/ replaces its system.cpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

#include "platform/posix/descriptor.h"
#include "platform/threads.h"

namespace tensorlift {

// When the file's contents last changed, and when anything about it did.
timespec time_written(const FileStatus& status);
timespec time_changed(const FileStatus& status);

// False only if this user is known to be unable to write the file.
bool may_be_writable(const Descriptor& file);

// The same file, for reads that bypass the system's cache. Invalid if that is refused.
Descriptor reopen_direct(const Descriptor& file);

// Tells which reads of one file should bypass the cache. Thread-safe.
class CacheProbe {
 public:
  CacheProbe() = default;
  CacheProbe(const CacheProbe&) = delete;
  CacheProbe& operator=(const CacheProbe&) = delete;
  virtual ~CacheProbe() = default;

  virtual bool is_cold(std::uint64_t offset, std::uint64_t size_bytes) const = 0;
};

// It borrows the descriptor. Null if no read should.
std::unique_ptr<CacheProbe> probe_cache(const Descriptor& file, std::uint64_t file_bytes);

// A new file in `folder`, for reading and writing, that has no name until `give_name`. Invalid
// where there are no such files.
Descriptor create_nameless(const std::filesystem::path& folder, mode_t mode);

// These two return false, and set errno, if they fail.
bool give_name(const Descriptor& nameless, const std::filesystem::path& path);
bool flush_to_disk(const Descriptor& file);

// Sets the disk to work on a range, where the system can, and does not wait for it.
void start_flush(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes);

// Makes sure, as far as the system can, that a range can be written. Returns zero, or an errno.
int claim_room(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes);

// Gives the room under whole pages of a file back, if the system can.
void release_room(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes);

// Replaces a shared mapping of the file with a private one, in one step to other threads: each
// write lands in the file before it, or in a private page after. False if it is still shared.
bool make_mapping_private(std::span<std::byte> mapped, const Descriptor& file, off_t offset);

// Those that the calling thread may run on, where the system lets it choose.
CpuSet thread_cpus();
void adopt_thread_cpus(const CpuSet& cpus);

}  // namespace tensorlift
