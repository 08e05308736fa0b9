#include "sink/gather.h"

#include <algorithm>
#include <cstring>

namespace tensorlift {

void Gatherer::pack(std::uint64_t from_offset, std::size_t width,
                    std::span<const std::int64_t> shape, std::span<const std::int64_t> strides,
                    std::uint64_t to_offset) {
  if (std::ranges::count(shape, 0) != 0) return;
  // The innermost axes that are contiguous make one run.
  std::size_t outer = shape.size();
  std::int64_t run = 1;
  while (outer > 0 && (shape[outer - 1] == 1 || strides[outer - 1] == run)) run *= shape[--outer];

  to_offset_ = to_offset;
  std::vector<std::int64_t> position(outer);
  std::int64_t element = 0;
  for (std::size_t axis = 0; axis != static_cast<std::size_t>(-1);) {
    append_run(from_offset + (static_cast<std::uint64_t>(element) * width),
               static_cast<std::uint64_t>(run) * width);
    for (axis = outer; axis-- > 0;) {
      if (++position[axis] < shape[axis]) {
        element += strides[axis];
        break;
      }
      element -= strides[axis] * (shape[axis] - 1);
      position[axis] = 0;
    }
  }
  flush();
}

void Gatherer::append_run(std::uint64_t from_offset, std::uint64_t size_bytes) {
  constexpr std::uint64_t kShortRunBytes = 1024;
  if (size_bytes < kShortRunBytes && !mapping_) mapping_ = from_->map_part(0, from_->size(), false);
  const bool mapped = size_bytes < kShortRunBytes && mapping_;
  while (size_bytes > 0) {
    if (used_ == buffer_.size()) flush();
    const std::size_t step = std::min<std::uint64_t>(size_bytes, buffer_.size() - used_);
    if (mapped) {
      std::memcpy(&buffer_[used_], mapping_.get() + from_offset, step);
    } else {
      from_->read_at(from_offset, std::span(buffer_).subspan(used_, step));
    }
    used_ += step;
    from_offset += step;
    size_bytes -= step;
  }
}

void Gatherer::flush() {
  to_.write_at(to_offset_, std::span(buffer_).first(used_));
  to_offset_ += used_;
  used_ = 0;
}

}  // namespace tensorlift
