#include "derived/assembled.h"

#include <algorithm>
#include <deque>
#include <optional>

#include "base/bytes.h"
#include "derived/derived_source.h"
#include "source/spool.h"

namespace tensorlift {
namespace {

using Counts = std::vector<std::uint64_t>;

constexpr std::uint64_t kScatterBytes = std::uint64_t{128} << 10;
constexpr std::uint64_t kMostRereadBytes = std::uint64_t{256} << 10;

// With the bytes of an element as one more axis, so that a read may start inside one.
Counts in_bytes(const Dimensions& dimensions, std::uint64_t last) {
  Counts counts(dimensions.begin(), dimensions.end());
  counts.push_back(last);
  return counts;
}

Counts row_major(const Counts& sizes) {
  Counts strides(sizes.size(), 1);
  for (std::size_t axis = sizes.size() - 1; axis-- > 0;) {
    strides[axis] = strides[axis + 1] * sizes[axis + 1];
  }
  return strides;
}

// Walks a box's bytes in row-major order, in the runs that are unbroken under `strides`.
class RunWalk {
 public:
  RunWalk(const Counts& sizes, const Counts& strides, std::uint64_t position)
      : sizes_(sizes), strides_(strides), index_(sizes.size()), axes_(sizes.size()) {
    for (; axes_ > 0 && (strides[axes_ - 1] == run_bytes_ || sizes[axes_ - 1] == 1); --axes_) {
      run_bytes_ *= sizes[axes_ - 1];
    }
    skipped_ = position % run_bytes_;
    position /= run_bytes_;
    for (std::size_t axis = axes_; axis-- > 0; position /= sizes[axis]) {
      index_[axis] = position % sizes[axis];
      start_ += index_[axis] * strides[axis];
    }
  }

  std::uint64_t offset() const { return start_ + skipped_; }

  std::uint64_t left_in_run() const { return run_bytes_ - skipped_; }

  // Calls `visit(offset, done, size)` for each run in the next `size_bytes`.
  template <class Visit>
  void advance(std::uint64_t size_bytes, const Visit& visit) {
    for (std::uint64_t done = 0; done < size_bytes;) {
      const std::uint64_t size = std::min(left_in_run(), size_bytes - done);
      visit(offset(), done, size);
      done += size;
      skipped_ += size;
      if (skipped_ == run_bytes_) next_run();
    }
  }

 private:
  void next_run() {
    skipped_ = 0;
    for (std::size_t axis = axes_; axis-- > 0;) {
      start_ += strides_[axis];
      if (++index_[axis] < sizes_[axis]) return;
      start_ -= std::exchange(index_[axis], 0) * strides_[axis];
    }
  }

  const Counts& sizes_;
  const Counts& strides_;
  Counts index_;
  std::size_t axes_;
  std::uint64_t run_bytes_ = 1;
  std::uint64_t start_ = 0;
  std::uint64_t skipped_ = 0;
};

// One box, read in its own row-major order.
class BoxReader {
 public:
  BoxReader(Box box, std::size_t width)
      : offsets(in_bytes(box.offsets, 0)),
        sizes(in_bytes(box.sizes, width)),
        locate_(std::move(box.locate)) {}

  // How many of its bytes come before this index of the whole. Both are in row-major order, so any
  // range of the whole takes one range of the box.
  std::uint64_t bytes_before(const Counts& index) const {
    std::uint64_t count = 0;
    bool is_inside = true;
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      count *= sizes[axis];
      if (!is_inside) continue;
      is_inside = index[axis] >= offsets[axis] && index[axis] - offsets[axis] < sizes[axis];
      if (index[axis] > offsets[axis]) count += std::min(index[axis] - offsets[axis], sizes[axis]);
    }
    return count;
  }

  void read(std::uint64_t position, std::span<std::byte> out) {
    const StoredBox& box = stored();
    if (box.strides.empty()) return box.record->read(box.offset_bytes + position, out);
    Counts strides = in_bytes(box.strides, 1);
    std::uint64_t reach = sizes.back();
    for (std::size_t axis = 0; axis + 1 < sizes.size(); ++axis) {
      strides[axis] *= sizes.back();
      reach += (sizes[axis] - 1) * strides[axis];
    }
    std::vector<std::byte> small(reach <= kMostRereadBytes ? reach : 0);
    box.record->read(box.offset_bytes, small);
    const std::byte* const from = small.empty() ? copied(box, reach) : small.data();
    RunWalk(sizes, strides, position).advance(out.size(), [&](auto offset, auto done, auto size) {
      std::memcpy(&out[done], from + offset, size);
    });
  }

  const StoredBox& stored() {
    const std::lock_guard lock(mutex_);
    if (!stored_) stored_ = locate_();
    return *stored_;
  }

  Counts offsets;
  Counts sizes;

 private:
  // Each piece of a transposed box touches all of it, so a large one is read from a mapped copy.
  const std::byte* copied(const StoredBox& box, std::uint64_t reach) {
    const std::lock_guard lock(mutex_);
    std::uint64_t done = 0;
    const auto read_some = [&](std::span<std::byte> out) {
      out = out.first(std::min<std::uint64_t>(out.size(), reach - done));
      box.record->read(box.offset_bytes + std::exchange(done, done + out.size()), out);
      return out.size();
    };
    if (!copy_) copy_ = spool(read_some, box.record->file().name())->map_part(0, reach, false);
    if (!copy_) fail(ErrorKind::out_of_memory, "a temporary file cannot be mapped");
    return copy_.get();
  }

  std::function<StoredBox()> locate_;
  std::mutex mutex_;
  std::optional<StoredBox> stored_;
  std::shared_ptr<std::byte> copy_;
};

std::vector<const Source*> files_of(const std::vector<Box>& boxes) {
  std::vector<const Source*> files;
  for (const Box& box : boxes) {
    if (box.file != nullptr) files.push_back(box.file);
  }
  return files;
}

class AssembledSource final : public DerivedSource {
 public:
  AssembledSource(std::string name, const Dimensions& shape, std::size_t width,
                  std::vector<Box> boxes)
      : DerivedSource(std::move(name), files_of(boxes)),
        shape_(in_bytes(shape, width)),
        strides_(row_major(shape_)) {
    for (Box& box : boxes) {
      if (std::ranges::count(box.sizes, 0) == 0) boxes_.emplace_back(std::move(box), width);
    }
  }

  std::uint64_t size() const override { return shape_[0] * strides_[0]; }

  bool is_checked() const override {
    return std::ranges::all_of(boxes_,
                               [](BoxReader& box) { return box.stored().record->has_check(); });
  }

  void read_at(std::uint64_t offset, std::span<std::byte> out) const override {
    if (out.empty()) return;
    const Counts first = index_of(offset);
    const Counts last = index_of(offset + out.size());
    std::vector<std::byte> packed;
    for (BoxReader& box : boxes_) {
      std::uint64_t position = box.bytes_before(first);
      const std::uint64_t end = box.bytes_before(last);
      if (position == end) continue;
      std::uint64_t corner = 0;
      for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
        corner += box.offsets[axis] * strides_[axis];
      }
      RunWalk walk(box.sizes, strides_, position);
      if (walk.left_in_run() >= end - position) {
        box.read(position, out.subspan(corner + walk.offset() - offset, end - position));
        continue;
      }
      for (; position < end; position += packed.size()) {
        packed.resize(std::min(end - position, is_remote() ? 8 * kScatterBytes : kScatterBytes));
        box.read(position, packed);
        walk.advance(packed.size(), [&](auto place, auto done, auto size) {
          std::memcpy(&out[corner + place - offset], &packed[done], size);
        });
      }
    }
  }

 private:
  // The end of the whole is one past the last index of the first axis.
  Counts index_of(std::uint64_t offset) const {
    Counts index(shape_.size());
    for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
      index[axis] = offset / strides_[axis];
      offset %= strides_[axis];
    }
    return index;
  }

  Counts shape_;
  Counts strides_;
  mutable std::deque<BoxReader> boxes_;
};

}  // namespace

std::shared_ptr<Source> assemble(std::string name, const Dimensions& shape, std::size_t width,
                                 std::vector<Box> boxes) {
  return std::make_shared<AssembledSource>(std::move(name), shape, width, std::move(boxes));
}

}  // namespace tensorlift
