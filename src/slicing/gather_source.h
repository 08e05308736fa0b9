// Sources that present scattered or compressed bytes of another as one run.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "source/extent.h"

namespace tensorlift {

struct Repeat {
  std::uint64_t count;
  std::uint64_t stride_bytes;
};

// Runs of equal size. The first is at `file_offset`, and the repeats, innermost first, place the
// others.
struct Runs {
  std::uint64_t file_offset = 0;
  std::uint64_t run_bytes = 0;
  std::vector<Repeat> repeats;
};

// The runs end to end. `base` must outlive the result.
std::shared_ptr<Source> gather_runs(const Source& base, Runs runs);

// The inflated bytes of a deflated extent, of which the first `wanted_bytes` will be read. A read
// that goes backwards starts from the beginning.
std::shared_ptr<Source> inflate_extent(const Extent& extent, std::uint64_t wanted_bytes);

}  // namespace tensorlift
