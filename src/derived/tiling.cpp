#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/bytes.h"
#include "base/limits.h"
#include "derived/assembled.h"

namespace tensorlift {
namespace {

std::uint64_t volume_of(const Dimensions& sizes) {
  std::uint64_t count = 1;
  for (const std::int64_t size : sizes) {
    count = checked_multiply(count, static_cast<std::uint64_t>(size));
  }
  return count;
}

bool lies_inside(const Box& box, const Dimensions& shape) {
  if (box.offsets.size() != shape.size() || box.sizes.size() != shape.size()) return false;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (box.sizes[axis] > shape[axis] - box.offsets[axis]) return false;
  }
  return true;
}

bool overlap(const Box& a, const Box& b) {
  for (std::size_t axis = 0; axis < a.sizes.size(); ++axis) {
    if (a.offsets[axis] + a.sizes[axis] <= b.offsets[axis] ||
        b.offsets[axis] + b.sizes[axis] <= a.offsets[axis]) {
      return false;
    }
  }
  return true;
}

std::size_t most_divided_axis(const std::vector<const Box*>& boxes) {
  std::size_t best = 0;
  std::size_t most = 0;
  for (std::size_t axis = 0; axis < boxes[0]->sizes.size(); ++axis) {
    std::set<std::int64_t> starts;
    for (const Box* box : boxes) starts.insert(box->offsets[axis]);
    if (starts.size() > std::exchange(most, std::max(most, starts.size()))) best = axis;
  }
  return best;
}

// A sweep along one axis, so that a box is compared only with those that are level with it there.
void refuse_overlaps(std::vector<const Box*> boxes) {
  if (boxes.size() < 2) return;
  if (boxes[0]->sizes.empty()) corrupt("its chunks overlap");
  const std::size_t axis = most_divided_axis(boxes);
  std::ranges::sort(boxes, {}, [axis](const Box* box) { return box->offsets[axis]; });
  std::uint64_t steps = 0;
  for (auto box = boxes.begin(); box != boxes.end(); ++box) {
    const std::int64_t end = (*box)->offsets[axis] + (*box)->sizes[axis];
    for (auto other = box + 1; other != boxes.end() && (*other)->offsets[axis] < end; ++other) {
      if (overlap(**box, **other)) {
        corrupt("its chunks at {} and {} overlap", (*box)->offsets, (*other)->offsets);
      }
      if (++steps > limits::kLevelChunks * boxes.size()) {
        fail(ErrorKind::limit, "its chunks are over the limit of {} side by side",
             limits::kLevelChunks);
      }
    }
  }
}

}  // namespace

void check_tiling(const Dimensions& shape, const std::vector<Box>& boxes) {
  if (boxes.size() > limits::kChunks) {
    fail(ErrorKind::limit, "it is over the limit of {} chunks", limits::kChunks);
  }
  std::vector<const Box*> filled;
  std::uint64_t covered = 0;
  for (const Box& box : boxes) {
    if (volume_of(box.sizes) == 0) continue;
    if (!lies_inside(box, shape)) {
      corrupt("its chunk of size {} at {} does not fit its shape {}", box.sizes, box.offsets,
              shape);
    }
    covered = checked_add(covered, volume_of(box.sizes));
    filled.push_back(&box);
  }
  refuse_overlaps(std::move(filled));
  if (covered != volume_of(shape)) {
    corrupt("its chunks leave a gap: they hold {} of its {} elements; a rank may be missing",
            covered, volume_of(shape));
  }
}

}  // namespace tensorlift
