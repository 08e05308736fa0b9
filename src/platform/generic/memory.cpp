// POSIX has no say in the size of pages, in what a fork inherits, or in where the heap grows.
#include "platform/memory.h"

namespace tensorlift {

void prefer_huge_pages(std::span<std::byte> /*bytes*/) {}

bool can_move_pages() {
  return false;
}

void move_pages(std::span<std::byte> /*from*/, std::byte* /*to*/) {}

void withhold_from_forks(std::span<std::byte> /*bytes*/) {}

HeapRoom::HeapRoom(std::size_t /*size_bytes*/) {}

void fault_in(std::span<std::byte> /*bytes*/) {}

}  // namespace tensorlift
