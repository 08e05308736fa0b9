// Takes the bytes that a worker has read to one device's buffers: swapped, cast, and then either
// written there, or compared with what is there.
#pragma once

#include <optional>

#include "transfer/context.h"
#include "transfer/ring.h"

namespace tensorlift {

class Delivery {
 public:
  // With no device, the bytes are dropped.
  Delivery(TransferContext& context, unsigned worker, Device* device);

  // Whether the file can be read straight into `host_address`; or into `slot`.
  bool writes_to_host() const { return is_host_ && !context_.compares(); }

  bool uploads() const { return ring_ && !context_.compares(); }

  std::byte* host_address(std::uint32_t block, std::uint64_t block_offset) const;

  std::span<std::byte> slot() const { return slot_; }

  // Announces what will be put next, in order. It fits one slot.
  void begin(const Job& job, std::span<const Span> pieces);

  // `bytes` are as the file has them, and may be changed. With `in_slot`, they lie in `slot`.
  void put(std::uint32_t block, std::uint64_t block_offset, std::span<std::byte> bytes,
           bool in_slot);

  void end(const Job& job);

  // Waits for the copies in flight.
  void finish();

 private:
  void submit(const Job& job);
  std::byte* claim(std::uint32_t block, std::uint64_t block_offset, std::size_t size_bytes);

  TransferContext& context_;
  bool is_host_;
  std::optional<Ring> ring_;
  std::span<std::byte> slot_;
  std::size_t slot_used_ = 0;
};

}  // namespace tensorlift
