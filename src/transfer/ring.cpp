#include "transfer/ring.h"

#include <exception>
#include <utility>

namespace tensorlift {
namespace {

// Runs a call of the device. If it fails, the slot is not used again.
template <class Slot, class Call>
void call_device(Slot& slot, const Call& call) {
  try {
    call(slot.memory->staging());
  } catch (const Error& error) {
    slot.memory->mark_failed();
    throw slot.naming(error);
  } catch (...) {
    slot.memory->mark_failed();
    throw;
  }
}

}  // namespace

Ring::Ring(WorkerGroup& group, unsigned worker, Device& device, Direction direction)
    : group_(group),
      device_(device),
      direction_(direction),
      is_relayed_(group.is_threaded() && device.caps().caller_thread),
      size_(group.sizing().slots_of(worker)),
      current_(size_ - 1) {}

Ring::~Ring() {
  for (Slot& slot : slots_) {
    if (!slot.is_submitted) continue;
    const auto wait_quietly = [&] {
      try {
        end_copies(slot);
      } catch (...) {  // NOLINT(bugprone-empty-catch): an earlier failure is on its way out.
      }
    };
    if (is_relayed_) {
      group_.post(wait_quietly).wait();
    } else {
      wait_quietly();
    }
  }
}

std::size_t Ring::advance() {
  current_ = (current_ + 1) % size_;
  wait();
  slots_[current_].copies.clear();
  return current_;
}

std::span<std::byte> Ring::bytes() {
  Slot& slot = slots_[current_];
  if (slot.memory) return slot.memory->staging().bytes();
  std::exception_ptr failure;  // Not in the task's future, where both threads would hold it.
  const auto borrow = [&] {
    try {
      slot.memory = group_.budget().borrow(device_, group_.sizing().slot_bytes);
    } catch (...) {
      failure = std::current_exception();
    }
  };
  if (is_relayed_) {
    group_.post(borrow).wait();
  } else {
    borrow();
  }
  if (failure) std::rethrow_exception(failure);
  return slot.memory->staging().bytes();
}

void Ring::add(const Copy& copy) {
  std::vector<Copy>& copies = slots_[current_].copies;
  if (!copies.empty()) {
    Copy& last = copies.back();
    if (last.buffer == copy.buffer && last.buffer_offset + last.size_bytes == copy.buffer_offset &&
        last.staging_offset + last.size_bytes == copy.staging_offset) {
      last.size_bytes += copy.size_bytes;
      return;
    }
  }
  copies.push_back(copy);
}

void Ring::submit(Naming naming) {
  bytes();
  Slot& slot = slots_[current_];
  slot.naming = std::move(naming);
  slot.is_submitted = true;
  if (!is_relayed_) return start_copies(slot);
  // The slot that comes next is asked about first, or it would queue behind this one's copies.
  if (size_ > 1) relay_wait(slots_[(current_ + 1) % size_]);
  group_.post([this, &slot] {
    if (!group_.stopping()) group_.attempt([&] { start_copies(slot); });
  });
}

void Ring::wait() {
  wait_for(slots_[current_]);
}

void Ring::finish() {
  for (Slot& slot : slots_) wait_for(slot);
}

void Ring::start_copies(Slot& slot) {
  slot.is_in_flight = true;  // Some copies may start although the call fails.
  call_device(slot, [&](Staging& staging) { device_.submit(staging, direction_, slot.copies); });
}

void Ring::end_copies(Slot& slot) {
  if (!std::exchange(slot.is_in_flight, false)) return;
  call_device(slot, [&](Staging& staging) { device_.wait(staging); });
}

void Ring::relay_wait(Slot& slot) {
  if (!slot.is_submitted || slot.relayed_wait.valid()) return;
  slot.relayed_wait = group_.post([this, &slot] { group_.attempt([&] { end_copies(slot); }); });
}

void Ring::wait_for(Slot& slot) {
  if (!slot.is_submitted) return;
  if (is_relayed_) {
    relay_wait(slot);
    slot.relayed_wait.get();
  } else {
    end_copies(slot);
  }
  slot.is_submitted = false;
}

}  // namespace tensorlift
