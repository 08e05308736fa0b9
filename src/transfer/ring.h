// One worker's staging slots on one device: it fills one while the device drains the other.
#pragma once

#include <array>
#include <future>
#include <memory>
#include <vector>

#include "transfer/context.h"

namespace tensorlift {

// Destroying it waits for its copies, whatever happened.
class Ring {
 public:
  Ring(TransferContext& context, Device& device)
      : context_(context),
        device_(device),
        relayed_(context.threaded && device.caps().caller_thread) {}

  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring();

  // Moves to the next slot, and waits until it is free.
  std::span<std::byte> acquire();

  // Adds a copy out of the current slot.
  // One that continues the copy before it joins that.
  void add(const Copy& copy);

  // Starts the copies that were added. Errors will name `job`.
  void submit(const Job& job);

  void drain();

 private:
  struct Slot {
    std::unique_ptr<Staging> staging;
    std::vector<Copy> copies;
    const Job* in_flight = nullptr;
    std::future<void> relayed;
  };

  void settle(Slot& slot);

  TransferContext& context_;
  Device& device_;
  bool relayed_;  // The thread that started the load does the copies.
  std::array<Slot, 2> slots_;
  std::size_t current_ = 0;
};

}  // namespace tensorlift
