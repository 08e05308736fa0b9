// Carries out jobs for one device: reads them, checksums them, and hands them on.
#pragma once

#include <memory>

#include "transfer/delivery.h"

namespace tensorlift {

class Worker {
 public:
  // With no device, the bytes are checked and dropped.
  Worker(TransferContext& context, unsigned number, Device* device)
      : context_(context), delivery_(context, number, device) {}

  void run(const Job& job);

  // Waits for the copies in flight.
  void finish() { delivery_.finish(); }

 private:
  void read_in_place(const Job& job);
  // False if the memory is not aligned as the file offset is, or the source refuses.
  bool read_direct_in_place(const Job& job);
  void read_within_page(const Job& job, std::uint64_t offset, std::span<std::byte> out);
  void read_in_steps(const Job& job);
  void read_through_buffer(const Job& job, bool in_slot, bool cold);
  void inflate(const Job& job);

  void read_and_checksum(const Job& job, std::span<std::byte> out);
  void checksum(std::size_t span, std::span<const std::byte> bytes);
  std::span<std::byte> part_of(const Job& job, const Span& span, std::span<std::byte> bytes) const;
  std::span<std::byte> scratch();

  TransferContext& context_;
  Delivery delivery_;
  std::unique_ptr<BorrowedStaging> scratch_;
};

}  // namespace tensorlift
