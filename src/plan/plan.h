// Cuts blocks into jobs that fit the host budget. A plan is plain data.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "placement/layout.h"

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
struct Lane {
  std::uint32_t device;
  std::vector<Job> jobs;
};

struct Plan {
  std::vector<Span> spans;  // A block's spans are consecutive, and in order.
  std::vector<Lane> lanes;
  std::uint64_t total_bytes = 0;
  unsigned workers = 1;
  // The size of each slot, and of the scratch buffer. A worker has two slots, and has scratch too
  // only if a job needs it.
  std::size_t buffer_bytes = 0;

  // The most that a job may read into a buffer. The rest is room to align a direct read.
  std::size_t payload_bytes() const { return buffer_bytes - (2 * kDirectAlignment); }

  // The most of `block` that fits a buffer both before and after its cast.
  std::uint64_t piece_bytes(const Block& block) const;

  std::span<const Span> spans_of(const Job& job) const {
    return std::span(spans).subspan(job.first_span, job.span_count);
  }
};

// What a transfer needs of its workers.
struct Demand {
  std::uint64_t footprint_bytes = 0;  // All that will pass through their buffers.
  bool inflates = false;
  bool casts = false;
  bool sequential = false;
  bool cold = false;  // Workers will mostly wait for a disk, or, if `remote`, for a network.
  bool remote = false;
};

struct Sizing {
  unsigned workers;
  std::size_t buffer_bytes;
};

// Shares out the host budget.
Sizing size_workers(const Demand& demand, const TransferOptions& options);

// Throws `invalid_argument` if no load could run within `host_budget`.
void check_host_budget(std::uint64_t host_budget);

Plan make_plan(const Manifest& manifest, std::span<const Block> blocks,
               const TransferOptions& options);

}  // namespace tensorlift
