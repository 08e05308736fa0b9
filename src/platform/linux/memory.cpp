#include "platform/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <vector>

#include "base/bytes.h"
#include "platform/linux/thread_id.h"

namespace tensorlift {
namespace {

void advise_pages_under(std::span<std::byte> bytes, int advice) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
  madvise(bytes.data() - lead, round_up(lead + bytes.size(), page), advice);
}

}  // namespace

void prefer_huge_pages(std::span<std::byte> bytes) {
  if (bytes.size() < kHugePageBytes) return;
  // Rounding outwards lets neighbouring allocations merge into one region and share the huge page
  // between them. The call fails, harmlessly, on kernels without huge pages.
  advise_pages_under(bytes, MADV_HUGEPAGE);
}

namespace {

bool try_moving(std::span<std::byte> from, std::byte* to) {
  constexpr int kLeavesMapped = 4;  // MREMAP_DONTUNMAP, from Linux 5.7. Old headers lack it.
  return mremap(from.data(), from.size(), from.size(),
                MREMAP_MAYMOVE | MREMAP_FIXED | kLeavesMapped, to) != MAP_FAILED;
}

}  // namespace

bool can_move_pages() {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const Pages pages(2 * page);
  return try_moving(pages.bytes().first(page), pages.bytes().data() + page);
}

void move_pages(std::span<std::byte> from, std::byte* to) {
  // A move that fails may already have unmapped `to`.
  if (!try_moving(from, to) && mmap(to, from.size(), PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
    throw std::bad_alloc();
  }
}

void withhold_from_forks(std::span<std::byte> bytes) {
  madvise(bytes.data(), bytes.size(), MADV_DONTFORK);
}

// glibc takes blocks of this size from the program break, joins them when they are freed, and gives
// them back to the system only if nothing lies above them. It does so for the main thread alone.
HeapRoom::HeapRoom(std::size_t size_bytes) {
  constexpr std::size_t kBlockBytes = std::size_t{120} << 10;
  if (thread_id() != getpid()) return;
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
