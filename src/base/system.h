// What the library needs of the operating system, files apart. One source file serves each system.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace tensorlift {

// The CPUs that the calling thread may run on.
unsigned usable_cpus();

// What a new thread would inherit from the calling one, in the system's own terms.
struct ThreadSettings {
  std::array<std::uint64_t, 16> cpus{};
  std::array<std::uint64_t, 16> blocked_signals{};
};

ThreadSettings thread_settings();
void adopt_thread_settings(const ThreadSettings& settings);

// Has the system give this process's signals to its other threads.
void block_signals();

// How many forks lie between this process and the one that loaded the library.
unsigned fork_depth();

std::uint64_t physical_memory_bytes();

// The most memory that this process has had resident.
std::uint64_t peak_resident_bytes();

// What is resident now and belongs to no file, so that the system cannot reclaim it.
std::uint64_t anonymous_resident_bytes();

bool stderr_is_terminal();

// Asks for huge pages under `bytes` if they are large enough to gain. The contents are kept.
void prefer_huge_pages(std::span<std::byte> bytes);

// Leaves these whole pages out of any forked child, so that a fork never makes the parent copy
// them.
void withhold_from_forks(std::span<std::byte> bytes);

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

// A shared library, never unloaded: drivers keep threads of their own.
class SharedLibrary {
 public:
  // Throws `unavailable`, with the loader's reason.
  explicit SharedLibrary(std::string name);

  // Null if the library lacks it.
  void* find(const char* name) const;

  // Throws `unavailable` if the library lacks it.
  void* symbol(const char* name) const;

 private:
  std::string name_;
  void* handle_;
};

// The file name of NVIDIA's driver library.
const char* cuda_driver_name();

// That of Intel's ISA-L, or null where the system's packages do not include it.
const char* isal_library_name();

}  // namespace tensorlift
