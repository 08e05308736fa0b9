// Memory that lies in a temporary file, so that the system can write it out when RAM is short.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace tensorlift {

// To a program it is ordinary memory: no other process can change it, not even a fork of this one.
// It starts as zeros. Any thread may call it.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  virtual ~Scratch() = default;

  virtual std::span<std::byte> bytes() const = 0;

  // Claims room on disk for a range, or throws `io`. Using a range without it may end the process.
  virtual void reserve(std::uint64_t offset, std::uint64_t size_bytes) = 0;

  // From now on, a page that is written moves to RAM, and the file stays as it is. Every fork does
  // this to all scratch memory. It does nothing where there are no forks.
  virtual void detach() = 0;

  virtual bool is_detached() const = 0;
};

// In `temporary_folder()`. Many share one descriptor. Throws `io`.
std::shared_ptr<Scratch> allocate_scratch(std::uint64_t size_bytes);

// Over the start of an empty temporary file of the caller's, as `open_descriptor` takes one.
std::shared_ptr<Scratch> map_scratch(int descriptor, std::uint64_t size_bytes);

// How many are alive.
std::size_t scratch_count();

}  // namespace tensorlift
