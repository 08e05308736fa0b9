// Asks whether a range of a file is in the page cache, without reading it.
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>

#include "base/bytes.h"
#include "platform/posix/system.h"

namespace tensorlift {
namespace {

// Longer than the largest folio, so that the last page of the mapping is never in the cache.
constexpr std::size_t kPastEndBytes = std::size_t{4} << 20;

class PageCacheProbe final : public CacheProbe {
 public:
  PageCacheProbe(int descriptor, std::uint64_t file_bytes);
  ~PageCacheProbe() override;

  // False where the system cannot tell.
  bool is_cold(std::uint64_t offset, std::uint64_t size_bytes) const override;

 private:
  bool is_resident(std::uint64_t offset) const;
  bool would_block(std::uint64_t offset) const;

  int descriptor_;
  std::size_t page_bytes_;
  std::size_t mapped_bytes_;
  void* mapping_;  // Never touched: mincore wants addresses.
  bool mincore_works_ = false;
};

PageCacheProbe::PageCacheProbe(int descriptor, std::uint64_t file_bytes)
    : descriptor_(descriptor),
      page_bytes_(static_cast<std::size_t>(sysconf(_SC_PAGESIZE))),
      mapped_bytes_(file_bytes + kPastEndBytes),
      mapping_(mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_SHARED, descriptor, 0)) {
  // For a file that this user neither owns nor may write, mincore calls every page resident.
  mincore_works_ = mapping_ != MAP_FAILED && !is_resident(mapped_bytes_ - 1);
}

PageCacheProbe::~PageCacheProbe() {
  if (mapping_ != MAP_FAILED) munmap(mapping_, mapped_bytes_);
}

bool PageCacheProbe::is_cold(std::uint64_t offset, std::uint64_t size_bytes) const {
  if (mincore_works_) {
    // Not the ends: reading the headers between records has brought those in.
    return !is_resident(offset + (size_bytes / 2)) && !is_resident(offset + (size_bytes / 4 * 3));
  }
  // This probe starts to read the page that it misses. A fixed page would pass for a cached range
  // in the next load, so the clock picks one.
  const auto ticks = std::chrono::steady_clock::now().time_since_epoch().count();
  return would_block(offset + (static_cast<std::uint64_t>(ticks) * page_bytes_ % size_bytes));
}

bool PageCacheProbe::is_resident(std::uint64_t offset) const {
  unsigned char state = 0;
  std::byte* page = static_cast<std::byte*>(mapping_) + round_down(offset, page_bytes_);
  return mincore(page, 1, &state) != 0 || (state & 1) != 0;
}

bool PageCacheProbe::would_block(std::uint64_t offset) const {
  char byte = 0;
  const iovec into{&byte, 1};
  return preadv2(descriptor_, &into, 1, static_cast<off_t>(offset), RWF_NOWAIT) < 0 &&
         errno == EAGAIN;
}

}  // namespace

std::unique_ptr<CacheProbe> probe_cache(const Descriptor& file, std::uint64_t file_bytes) {
  return std::make_unique<PageCacheProbe>(file.number(), file_bytes);
}

}  // namespace tensorlift
