// The host's memory, by the page.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace tensorlift {

inline constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

std::uint64_t physical_memory_bytes();

// Asks for huge pages under `bytes` if they are large enough to gain. The contents are kept.
void prefer_huge_pages(std::span<std::byte> bytes);

// Leaves these whole pages out of any forked child, so that a fork never makes the parent copy
// them.
void withhold_from_forks(std::span<std::byte> bytes);

// Whether `move_pages` ever does anything here.
bool can_move_pages();

// Puts the pages under `from` at `to`, where the system can, which spares it clearing fresh ones.
// Both are whole pages of private, anonymous memory. They stay mapped, with undefined contents.
void move_pages(std::span<std::byte> from, std::byte* to);

// Page-aligned memory that goes back to the system, not to a heap, when it is destroyed.
class Pages {
 public:
  explicit Pages(std::size_t size_bytes);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

// Has the C heap grow by about `size_bytes` now, and keep that free room until this is destroyed.
class HeapRoom {
 public:
  explicit HeapRoom(std::size_t size_bytes);

  // What the heap grew by. Empty where that cannot be told.
  std::span<std::byte> fresh_pages() const { return fresh_pages_; }

 private:
  std::span<std::byte> fresh_pages_;
  std::shared_ptr<void> fence_;
};

// Brings the pages under `bytes` into RAM, ready for writing. It changes no byte, so others may be
// using them, or may have unmapped them.
void fault_in(std::span<std::byte> bytes);

}  // namespace tensorlift
