#include <sys/mman.h>
#include <sys/statvfs.h>

#include "platform/posix/system.h"

namespace tensorlift {

// An access list may grant more than the mode does, so only a read-only file system is sure.
bool may_be_writable(const Descriptor& file) {
  struct statvfs volume{};
  return fstatvfs(file.number(), &volume) != 0 || (volume.f_flag & ST_RDONLY) == 0;
}

Descriptor create_nameless(const std::filesystem::path& /*folder*/, mode_t /*mode*/) {
  return Descriptor();
}

bool give_name(const Descriptor& /*nameless*/, const std::filesystem::path& /*path*/) {
  errno = ENOTSUP;
  return false;
}

void start_flush(const Descriptor& /*file*/, std::uint64_t /*offset*/,
                 std::uint64_t /*size_bytes*/) {}

// Not every system has posix_fallocate, and a file system that copies on write cannot keep its
// promise. So this only looks whether there is room now, and for what earlier calls were given.
int claim_room(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes) {
  constexpr std::uint64_t kBlockBytes = 512;
  struct statvfs volume{};
  FileStatus status{};
  if (fstatvfs(file.number(), &volume) != 0 || fstat(file.number(), &status) != 0) return errno;
  const std::uint64_t room = (std::uint64_t{volume.f_bavail} * volume.f_frsize) +
                             (static_cast<std::uint64_t>(status.st_blocks) * kBlockBytes);
  return offset + size_bytes <= room ? 0 : ENOSPC;
}

bool make_mapping_private(std::span<std::byte> mapped, const Descriptor& file, off_t offset) {
  constexpr int kFlags = MAP_PRIVATE | MAP_NORESERVE;
  constexpr int kAccess = PROT_READ | PROT_WRITE;
  // A fixed mapping that fails may leave a gap, so it is first tried where that does no harm.
  void* const trial = mmap(nullptr, mapped.size(), kAccess, kFlags, file.number(), offset);
  if (trial == MAP_FAILED) return false;
  munmap(trial, mapped.size());
  return mmap(mapped.data(), mapped.size(), kAccess, kFlags | MAP_FIXED, file.number(), offset) !=
         MAP_FAILED;
}

}  // namespace tensorlift
