#include "platform/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "base/bytes.h"

namespace tensorlift {
namespace {

constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

void advise_pages_under(std::span<std::byte> bytes, int advice) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
  madvise(bytes.data() - lead, round_up(lead + bytes.size(), page), advice);
}

}  // namespace

std::uint64_t physical_memory_bytes() {
  return static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

void prefer_huge_pages(std::span<std::byte> bytes) {
  if (bytes.size() < kHugePageBytes) return;
  // Rounding outwards lets neighbouring allocations merge into one region and share the huge page
  // between them. The call fails, harmlessly, on kernels without huge pages.
  advise_pages_under(bytes, MADV_HUGEPAGE);
}

void withhold_from_forks(std::span<std::byte> bytes) {
  madvise(bytes.data(), bytes.size(), MADV_DONTFORK);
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

// glibc takes blocks of this size from the program break, joins them when they are freed, and gives
// them back to the system only if nothing lies above them. It does so for the main thread alone.
HeapRoom::HeapRoom(std::size_t size_bytes) {
  constexpr std::size_t kBlockBytes = std::size_t{120} << 10;
  if (gettid() != getpid()) return;
  std::vector<std::unique_ptr<void, void (*)(void*)>> blocks;
  blocks.reserve((size_bytes / kBlockBytes) + 1);
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::uintptr_t begin = round_up(reinterpret_cast<std::uintptr_t>(sbrk(0)), page);
  while (blocks.size() < blocks.capacity()) {
    blocks.emplace_back(std::malloc(kBlockBytes), std::free);  // NOLINT(*-no-malloc)
  }
  const std::uintptr_t end = round_down(reinterpret_cast<std::uintptr_t>(sbrk(0)), page);
  if (end <= begin) return;
  fresh_pages_ = {reinterpret_cast<std::byte*>(begin), std::min(end - begin, size_bytes)};
  fence_ = std::move(blocks.back());
}

void fault_in(std::span<std::byte> bytes) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which fails before Linux 5.14.
  advise_pages_under(bytes, kPopulateWrite);
}

}  // namespace tensorlift
