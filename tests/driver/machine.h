// The state behind the substitute driver.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "driver/control.h"

namespace substitute {

// Thrown for a call that breaks the driver's rules.
struct Misuse {
  Result result;
  const char* why;
};

void require(bool kept, Result result, const char* why);

// Device addresses start here, so that the host faults if it takes one for a pointer.
inline constexpr Address kFirstDeviceAddress = Address{1} << 60;

struct Block {
  std::size_t gpu;
  std::size_t size_bytes;
  std::shared_ptr<std::byte> bytes;  // Queued copies share it.
  bool registered = false;           // The caller's own memory.
  bool portable = true;              // Copies of any GPU may use it.
};

// Device memory or pinned host memory.
struct Heap {
  std::map<Address, Block> blocks;
  std::array<std::uint64_t, kGpus> gpu_bytes{};

  std::uint64_t used_bytes() const { return gpu_bytes[0] + gpu_bytes[1]; }

  // The block that holds the whole range, or the end of `blocks`.
  std::map<Address, Block>::const_iterator find(Address address, std::size_t size_bytes) const;

  // Throws Misuse, for the reason `why`, unless one block holds the whole range.
  std::shared_ptr<std::byte> at(Address address, std::size_t size_bytes, const char* why) const;

  bool overlaps(Address address, std::size_t size_bytes) const;

  void add(Address address, const Block& block);
  void release(Address address);
};

// Memory that is page-aligned and full of rubbish.
Block make_block(std::size_t gpu, std::size_t size_bytes);

struct Stream;

// The first `position` pieces of work on a stream.
struct Marker {
  std::shared_ptr<Stream> stream;
  std::uint64_t position = 0;
};

// A wait, a copy and a kernel, in that order. Each may be absent.
struct Work {
  Marker after{};
  std::shared_ptr<std::byte> to{};
  std::shared_ptr<std::byte> from{};
  std::size_t size_bytes = 0;
  std::function<void()> kernel{};
};

struct Stream {
  std::size_t gpu = 0;
  bool blocking = false;  // Waits for the default stream.
  std::uint64_t finished = 0;
  std::deque<Work> queue{};
};

Marker end_of(const std::shared_ptr<Stream>& stream);

bool is_reached(const Marker& marker);

void run_until(const Marker& marker);

void enqueue(Stream& stream, Work work);

struct Event {
  std::size_t gpu;
  Marker marker{};
};

struct Gpu {
  int retains = 0;
  std::uint64_t context_id = 0;  // Zero while it has no context.
  std::shared_ptr<Stream> default_stream;
};

struct Machine {
  Machine();

  // Runs all the work that is queued for the GPU.
  void synchronize(std::size_t gpu) const;

  // Drops the GPU's queued work, and all that was created under its context.
  void destroy_context(std::size_t gpu);

  // Records and prints it. Returns its result.
  Result record(const char* function, const Misuse& misuse);

  std::mutex mutex;
  Settings settings;
  Report report;
  std::uint64_t call_count = 0;
  int pushed_contexts = 0;  // On all threads.
  bool initialized = false;
  bool forked = false;      // After it was initialised.
  Result fault = kSuccess;  // Of a kernel. All later work fails with it, until a reset.
  std::string misuse_log;
  std::array<Gpu, kGpus> gpus;
  bool shows_one_gpu = false;  // By SUBSTITUTE_CUDA_ONE_GPU. With two, libraries use NCCL.
  Heap device;
  Heap pinned;
  std::map<Handle, std::shared_ptr<Stream>> streams;
  std::map<Handle, Event> events;
  Handle next_handle = 0x1000;
  Address next_address = kFirstDeviceAddress;
  std::uint64_t next_context_id = 1;
};

Machine& machine();

}  // namespace substitute
