// Shares out the host budget among workers, their slots and their scratch buffers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tensorlift/options.h"

namespace tensorlift {

inline constexpr unsigned kMaxWorkers = 16;
inline constexpr std::uint64_t kMaxRequestBytes = std::uint64_t{16} << 20;  // Over a network.

// What a transfer needs of its workers.
struct Workload {
  std::uint64_t footprint_bytes = 0;  // All that will pass through their buffers.
  bool inflates = false;
  bool needs_scratch = false;  // Besides slots: to cast or to compare.
  bool sequential = false;
  bool cold = false;  // Workers will mostly wait for a disk, or, if `remote`, for a network.
  bool remote = false;
};

// Each worker has one or two slots, and a scratch buffer if a job needs it.
struct Sizing {
  unsigned workers = 1;
  unsigned slots = 2;  // Of all workers together.
  bool keeps_slots = false;
  std::size_t slot_bytes = 0;
  std::size_t scratch_bytes = 0;    // At most `slot_bytes`.
  std::uint64_t staging_bytes = 0;  // The part of the budget that is for slots and scratch.

  // Enough for any other transfer within the same budget.
  unsigned kept_slots() const;

  unsigned slots_of(unsigned worker) const { return worker + workers < slots ? 2 : 1; }
};

Sizing size_workers(const Workload& workload, const TransferOptions& options);

// For all but remote files, the size of a slot follows from the budget alone, so that every
// transfer can use the slots of the one before.
std::size_t slot_bytes_within(std::uint64_t host_budget);

// Throws `invalid_argument` if no load could run within `host_budget`.
void check_host_budget(std::uint64_t host_budget);

}  // namespace tensorlift
