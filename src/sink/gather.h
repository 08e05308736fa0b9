// Copies strided tensors from one file to another, packed in row-major order.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "sink/output_file.h"

namespace tensorlift {

// Borrows the file that it writes.
class Gatherer {
 public:
  Gatherer(std::shared_ptr<Source> from, const OutputFile& to) : from_(std::move(from)), to_(to) {}

  // The tensor must lie inside the source. Strides count elements of `width` bytes.
  void pack(std::uint64_t from_offset, std::size_t width, std::span<const std::int64_t> shape,
            std::span<const std::int64_t> strides, std::uint64_t to_offset);

 private:
  void append_run(std::uint64_t from_offset, std::uint64_t size_bytes);
  void flush();

  std::shared_ptr<Source> from_;
  const OutputFile& to_;
  std::shared_ptr<std::byte> mapping_;  // For runs too short to be worth a read each.
  std::vector<std::byte> buffer_ = std::vector<std::byte>(std::size_t{128} << 10);
  std::size_t used_ = 0;
  std::uint64_t to_offset_ = 0;
};

}  // namespace tensorlift
