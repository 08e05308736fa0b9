#include "platform/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/fail.h"

namespace tensorlift {

std::uint64_t physical_memory_bytes() {
  return static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

Pages::Pages(std::size_t size_bytes) {
  // A direct read into a huge page is one segment for the disk, instead of 512.
  const std::size_t spare = size_bytes % kHugePageBytes == 0 ? kHugePageBytes : 0;
  void* data =
      mmap(nullptr, size_bytes + spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    fail(ErrorKind::out_of_memory, "the host is out of memory: cannot allocate {} bytes",
         size_bytes);
  }
  const std::size_t lead = spare == 0 ? 0 : (0 - reinterpret_cast<std::uintptr_t>(data)) % spare;
  bytes_ = {static_cast<std::byte*>(data) + lead, size_bytes};
  if (spare == 0) return;
  if (lead != 0) munmap(data, lead);
  munmap(bytes_.data() + size_bytes, spare - lead);
  prefer_huge_pages(bytes_);
}

Pages::~Pages() {
  munmap(bytes_.data(), bytes_.size());
}

}  // namespace tensorlift
