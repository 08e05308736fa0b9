// Cuts blocks into jobs that fit the host budget. A plan is plain data.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "placement/layout.h"
#include "plan/sizing.h"

namespace tensorlift {

// Where a cast's output may start in a slot.
inline constexpr std::uint64_t kOutputAlignment = 16;

// A piece of one block.
struct Span {
  std::uint32_t block;
  std::uint64_t block_offset;
  std::uint64_t size_bytes;
};

// One read: a piece of a large block, or several small neighbours and the gaps between them. A
// deflated block can only be read in order, so it is one job whatever its size.
struct Job {
  const Source* source;
  std::uint64_t file_offset;
  std::uint64_t size_bytes;
  std::size_t first_span;
  std::size_t span_count;
  bool inflates;
  bool casts;
};

// The jobs of one device, in file order.
struct JobList {
  std::uint32_t device;
  std::vector<Job> jobs;
};

// The most that a job may read into a buffer. The rest is room to align a direct read.
constexpr std::size_t payload_of(std::size_t buffer_bytes) {
  return buffer_bytes - (2 * kDirectAlignment);
}

struct Plan {
  std::vector<Span> spans;  // A block's spans are consecutive, and in order.
  std::vector<JobList> job_lists;
  std::uint64_t total_bytes = 0;
  Sizing sizing;
  std::size_t job_bytes = 0;  // The most that one job reads, and the most that it delivers.

  // The most of `block` that fits a buffer both before and after its cast.
  std::uint64_t piece_bytes(const Block& block) const;

  std::span<const Span> spans_of(const Job& job) const {
    return std::span(spans).subspan(job.first_span, job.span_count);
  }
};

// With `compares`, the file's bytes go to scratch, and the slots take the device's.
Plan make_plan(const Manifest& manifest, std::span<const Block> blocks,
               const TransferOptions& options, bool compares);

}  // namespace tensorlift
