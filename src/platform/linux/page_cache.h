// Asks whether a range of a file is in the page cache, without reading it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorlift {

// Borrows the descriptor. Thread-safe.
class PageCacheProbe {
 public:
  PageCacheProbe(int descriptor, std::uint64_t file_bytes);
  PageCacheProbe(const PageCacheProbe&) = delete;
  PageCacheProbe& operator=(const PageCacheProbe&) = delete;
  ~PageCacheProbe();

  // False where the system cannot tell.
  bool is_cold(std::uint64_t offset, std::uint64_t size_bytes) const;

 private:
  bool is_resident(std::uint64_t offset) const;
  bool would_block(std::uint64_t offset) const;

  int descriptor_;
  std::size_t page_bytes_;
  std::size_t mapped_bytes_;
  void* mapping_;  // Never touched: mincore wants addresses.
  bool mincore_works_ = false;
};

}  // namespace tensorlift
