#include "platform/posix/system.h"

#include <mach/mach.h>
#include <sys/param.h>

#include <array>

#include "platform/library.h"
#include "platform/memory.h"
#include "platform/process.h"

namespace tensorlift {
namespace {

class AlwaysCold final : public CacheProbe {
 public:
  bool is_cold(std::uint64_t /*offset*/, std::uint64_t /*size_bytes*/) const override {
    return true;
  }
};

task_vm_info_data_t memory_of_task() {
  task_vm_info_data_t info{};
  mach_msg_type_number_t count = TASK_VM_INFO_COUNT;
  task_info(mach_task_self(), TASK_VM_INFO, reinterpret_cast<task_info_t>(&info), &count);
  return info;
}

}  // namespace

timespec time_written(const FileStatus& status) {
  return status.st_mtimespec;
}

timespec time_changed(const FileStatus& status) {
  return status.st_ctimespec;
}

// F_NOCACHE belongs to the open file, which a duplicate would share with the caller's descriptor.
Descriptor reopen_direct(const Descriptor& file) {
  std::array<char, MAXPATHLEN> path{};
  if (fcntl(file.number(), F_GETPATH, path.data()) != 0) return Descriptor();
  Descriptor direct(open(path.data(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (!direct.valid()) return direct;
  const FileStatus wanted = status_of(file);
  const FileStatus found = status_of(direct);
  const bool is_same = wanted.st_dev == found.st_dev && wanted.st_ino == found.st_ino;
  return is_same && fcntl(direct.number(), F_NOCACHE, 1) == 0 ? std::move(direct) : Descriptor();
}

// The GPU shares the RAM, so a large model that stayed in the cache would be held twice.
std::unique_ptr<CacheProbe> probe_cache(const Descriptor& /*file*/, std::uint64_t file_bytes) {
  if (file_bytes < physical_memory_bytes() / 4) return nullptr;
  return std::make_unique<AlwaysCold>();
}

// fsync stops at the drive's own cache, but some file systems have nothing better.
bool flush_to_disk(const Descriptor& file) {
  return fcntl(file.number(), F_FULLFSYNC) == 0 || fsync(file.number()) == 0;
}

void release_room(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes) {
  fpunchhole_t hole{};
  hole.fp_offset = static_cast<off_t>(offset);
  hole.fp_length = static_cast<off_t>(size_bytes);
  fcntl(file.number(), F_PUNCHHOLE, &hole);
}

std::uint64_t peak_resident_bytes() {
  return memory_of_task().resident_size_peak;
}

std::uint64_t anonymous_resident_bytes() {
  return memory_of_task().internal;
}

// NVIDIA has made no driver for macOS since 2019, so loading this fails with the reason.
const char* cuda_driver_name() {
  return "libcuda.dylib";
}

const char* vulkan_loader_name() {
  return "libvulkan.1.dylib";
}

const char* isal_library_name() {
  return nullptr;
}

const char* shared_runtime_name() {
  return nullptr;
}

}  // namespace tensorlift
