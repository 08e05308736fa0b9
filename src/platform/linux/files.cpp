#include <sys/mman.h>

#include "platform/linux/proc.h"
#include "platform/posix/system.h"

namespace tensorlift {

timespec time_written(const FileStatus& status) {
  return status.st_mtim;
}

timespec time_changed(const FileStatus& status) {
  return status.st_ctim;
}

bool may_be_writable(const Descriptor& file) {
  return eaccess(proc_path(file).c_str(), W_OK) == 0;
}

Descriptor reopen_direct(const Descriptor& file) {
  return reopen_by_proc(file, O_RDONLY | O_DIRECT);
}

Descriptor create_nameless(const std::filesystem::path& folder, mode_t mode) {
  return Descriptor(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, mode));
}

bool give_name(const Descriptor& nameless, const std::filesystem::path& path) {
  return linkat(AT_FDCWD, proc_path(nameless).c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) ==
         0;
}

bool flush_to_disk(const Descriptor& file) {
  return fsync(file.number()) == 0;
}

// A failure is kept for fsync to report.
void start_flush(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes) {
  sync_file_range(file.number(), static_cast<off_t>(offset), static_cast<off_t>(size_bytes),
                  SYNC_FILE_RANGE_WRITE);
}

int claim_room(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes) {
  int code = EINTR;
  while (code == EINTR) {
    code =
        posix_fallocate(file.number(), static_cast<off_t>(offset), static_cast<off_t>(size_bytes));
  }
  return code;
}

void release_room(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes) {
  fallocate(file.number(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(size_bytes));
}

// Mapping straight over the old pages would leave a gap if it failed.
bool make_mapping_private(std::span<std::byte> mapped, const Descriptor& file, off_t offset) {
  const std::size_t size = mapped.size();
  void* const fresh = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                           file.number(), offset);
  if (fresh == MAP_FAILED) return false;
  if (mremap(fresh, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, mapped.data()) != MAP_FAILED) {
    return true;
  }
  munmap(fresh, size);
  return false;
}

}  // namespace tensorlift
