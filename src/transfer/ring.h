// One worker's slots on one device, in either direction: it works on one while the device works on
// the other.
#pragma once

#include <array>
#include <functional>
#include <future>
#include <memory>
#include <vector>

#include "tensorlift/error.h"
#include "transfer/worker_group.h"

namespace tensorlift {

// Destroying it waits for its copies, whatever happened, and gives its slots back to the pool.
class Ring {
 public:
  static constexpr std::size_t kMaxSlots = 2;

  // Adds to an error of the device what the slot held.
  using Naming = std::function<Error(const Error&)>;

  Ring(WorkerGroup& group, unsigned worker, Device& device, Direction direction);
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring();

  std::size_t size() const { return size_; }

  // Moves to the next slot, waits for its copies, and returns its position.
  std::size_t advance();

  // Of the current slot.
  std::span<std::byte> bytes();

  // Adds a copy out of the current slot, or into it. One that continues the last joins that.
  void add(const Copy& copy);

  // Starts the copies that were added.
  void submit(Naming naming);

  // Waits for the copies of the current slot.
  void wait();

  // Waits for all copies.
  void finish();

 private:
  struct Slot {
    std::unique_ptr<BorrowedStaging> memory;
    std::vector<Copy> copies;
    Naming naming;
    bool is_submitted = false;
    std::future<void> relayed_wait;
    // Written by whichever thread calls the device.
    bool is_in_flight = false;
  };

  void start_copies(Slot& slot);
  void end_copies(Slot& slot);
  void relay_wait(Slot& slot);
  void wait_for(Slot& slot);

  WorkerGroup& group_;
  Device& device_;
  Direction direction_;
  bool is_relayed_;  // The thread that started the transfer makes all calls of the device.
  std::size_t size_;
  std::size_t current_;
  std::array<Slot, kMaxSlots> slots_;
};

}  // namespace tensorlift
