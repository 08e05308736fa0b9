// A tensor in row-major order, put together from boxes that lie anywhere, in any layout.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "derived/checked_record.h"

namespace tensorlift {

using Dimensions = std::vector<std::int64_t>;

// Where a box's elements lie. All of them are inside the record.
struct StoredBox {
  std::shared_ptr<CheckedRecord> record;
  std::uint64_t offset_bytes = 0;
  Dimensions strides{};  // In elements. Empty for row-major order.
};

struct Box {
  Dimensions offsets;
  Dimensions sizes;
  const Source* file = nullptr;
  std::function<StoredBox()> locate{};  // Called when the box is first read.
};

// Throws `corrupt` unless the boxes cover each element of the shape exactly once.
void check_tiling(const Dimensions& shape, const std::vector<Box>& boxes);

// The boxes tile the shape. `width` is the bytes of an element.
std::shared_ptr<Source> assemble(std::string name, const Dimensions& shape, std::size_t width,
                                 std::vector<Box> boxes);

}  // namespace tensorlift
