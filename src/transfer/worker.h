// Carries out jobs for one device: read, checksum, swap, cast, deliver.
#pragma once

#include <memory>
#include <optional>

#include "base/system.h"
#include "transfer/ring.h"

namespace tensorlift {

class Worker {
 public:
  // With no device, the bytes are checked and dropped.
  Worker(TransferContext& context, Device* device);

  void run(const Job& job);

  // Waits for the copies in flight.
  void finish();

 private:
  void read_in_place(const Job& job);
  void cast_in_steps(const Job& job);
  void read_through_buffer(const Job& job, bool cold);
  void inflate(const Job& job);

  void read_and_checksum(const Job& job, std::span<std::byte> out);
  bool read_direct(const Job& job, std::span<std::byte> buffer);
  void checksum(std::size_t span, std::span<const std::byte> bytes);
  void begin_output();
  void deliver(std::uint32_t block, std::uint64_t block_offset, std::span<std::byte> bytes,
               bool in_slot);
  std::byte* host_address(std::uint32_t block, std::uint64_t block_offset) const;
  std::span<std::byte> part_of(const Job& job, const Span& span, std::span<std::byte> bytes) const;
  std::span<std::byte> scratch();

  TransferContext& context_;
  bool to_host_;
  std::unique_ptr<Ring> ring_;
  std::optional<Pages> scratch_;
  std::span<std::byte> slot_;
  std::size_t slot_used_ = 0;
};

}  // namespace tensorlift
