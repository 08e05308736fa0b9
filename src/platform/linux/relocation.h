// Moves mapped memory off its file while other threads go on using it.
#pragma once

#include <cstddef>
#include <span>

namespace tensorlift {

// Linux cannot copy a page and replace it in one step, so each piece is read-only in between. A
// thread that writes to it then gets SIGSEGV, and a handler has that thread try again. The handler
// is installed by the first move, and passes every other fault to the one that it found.
//
// One thread at a time may use any of these, and no thread may fork during `run`.
class Relocation {
 public:
  // Must be destroyed before `mapped` is unmapped, and no sooner: a signal may come late.
  explicit Relocation(std::span<std::byte> mapped) : mapped_(mapped) {}

  Relocation(const Relocation&) = delete;
  Relocation& operator=(const Relocation&) = delete;
  ~Relocation();

  // Puts anonymous memory with the same contents at the same addresses. If memory runs out it
  // returns false, and leaves the rest as it was.
  bool run();

  // The same for a read-only mapping, with a temporary file in place of the memory. If it returns
  // false, nothing has changed.
  bool run_into_file();

  struct Range;

 private:
  std::span<std::byte> mapped_;
  Range* range_ = nullptr;
};

}  // namespace tensorlift
