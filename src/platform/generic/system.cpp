// For a system of which nothing is known but that it follows POSIX, and names its libraries as ELF
// systems do.
#include "platform/posix/system.h"

#include "platform/library.h"
#include "platform/process.h"

namespace tensorlift {

timespec time_written(const FileStatus& status) {
  return status.st_mtim;
}

timespec time_changed(const FileStatus& status) {
  return status.st_ctim;
}

Descriptor reopen_direct(const Descriptor& /*file*/) {
  return Descriptor();
}

std::unique_ptr<CacheProbe> probe_cache(const Descriptor& /*file*/, std::uint64_t /*file_bytes*/) {
  return nullptr;
}

bool flush_to_disk(const Descriptor& file) {
  return fsync(file.number()) == 0;
}

void release_room(const Descriptor& /*file*/, std::uint64_t /*offset*/,
                  std::uint64_t /*size_bytes*/) {}

std::uint64_t peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<std::uint64_t>(usage.ru_maxrss) << 10;
}

// Only a bound.
std::uint64_t anonymous_resident_bytes() {
  return peak_resident_bytes();
}

const char* cuda_driver_name() {
  return "libcuda.so.1";
}

const char* vulkan_loader_name() {
  return "libvulkan.so.1";
}

const char* isal_library_name() {
  return "libisal.so.2";
}

const char* shared_runtime_name() {
  return nullptr;
}

}  // namespace tensorlift
