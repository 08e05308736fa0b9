#include "platform/memory.h"

#include "base/fail.h"
#include "platform/windows/win32.h"

namespace tensorlift {

std::uint64_t physical_memory_bytes() {
  return memory_status().ullTotalPhys;
}

void withhold_from_forks(std::span<std::byte> /*bytes*/) {}

// Large pages need a privilege, and cannot be put under memory that is already allocated.
void prefer_huge_pages(std::span<std::byte> /*bytes*/) {}

bool can_move_pages() {
  return false;
}

void move_pages(std::span<std::byte> /*from*/, std::byte* /*to*/) {}

Pages::Pages(std::size_t size_bytes) {
  void* data = VirtualAlloc(nullptr, size_bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (data == nullptr) {
    fail(ErrorKind::out_of_memory, "the host is out of memory: cannot allocate {} bytes",
         size_bytes);
  }
  bytes_ = {static_cast<std::byte*>(data), size_bytes};
}

Pages::~Pages() {
  VirtualFree(bytes_.data(), 0, MEM_RELEASE);
}

// Its heap does not say where it will grow.
HeapRoom::HeapRoom(std::size_t /*size_bytes*/) {}

void fault_in(std::span<std::byte> /*bytes*/) {}

}  // namespace tensorlift
