#include "transfer/ring.h"

#include <utility>

namespace tensorlift {

Ring::~Ring() {
  for (Slot& slot : slots_) {
    if (slot.relayed.valid()) slot.relayed.wait();
  }
}

std::span<std::byte> Ring::acquire() {
  current_ = (current_ + 1) % slots_.size();
  Slot& slot = slots_[current_];
  if (!slot.staging) slot.staging = device_.staging(context_.plan.buffer_bytes);
  settle(slot);
  slot.copies.clear();
  return slot.staging->bytes();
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

void Ring::submit(const Job& job) {
  Slot& slot = slots_[current_];
  if (!relayed_) {
    device_.submit(*slot.staging, Direction::to_device, slot.copies);
    slot.in_flight = &job;
    return;
  }
  slot.relayed = context_.crew.post([this, &slot, &job] {
    context_.naming(job, [&] {
      device_.submit(*slot.staging, Direction::to_device, slot.copies);
      device_.wait(*slot.staging);
    });
  });
}

void Ring::drain() {
  for (Slot& slot : slots_) settle(slot);
}

void Ring::settle(Slot& slot) {
  if (slot.relayed.valid()) slot.relayed.get();
  if (const Job* job = std::exchange(slot.in_flight, nullptr)) {
    context_.naming(*job, [&] { device_.wait(*slot.staging); });
  }
}

}  // namespace tensorlift
