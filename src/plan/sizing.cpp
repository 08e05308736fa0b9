#include "plan/sizing.h"

#include <algorithm>
#include <bit>

#include "base/fail.h"
#include "platform/threads.h"
#include "source/extent.h"

namespace tensorlift {
namespace {

constexpr std::uint64_t kBytesPerWorker = std::uint64_t{1} << 20;  // Less is not worth a thread.
// One huge page, which a disk fills several times faster than small ones. Larger slots leave the
// processor's cache, and are slower.
constexpr std::uint64_t kMaxSlotBytes = std::uint64_t{2} << 20;
// Rather fewer workers than slots below this size.
constexpr std::uint64_t kGoodSlotBytes = std::uint64_t{256} << 10;
constexpr unsigned kColdWorkers = 8;
// A request has a round trip to pay for. AWS advises 8 to 16 MB.
constexpr std::uint64_t kGoodRequestBytes = std::uint64_t{8} << 20;

unsigned count_workers(const Workload& workload, const TransferOptions& options, unsigned useful,
                       std::uint64_t affordable) {
  const auto wanted =
      std::min<std::uint64_t>({options.threads != 0 ? options.threads : useful, kMaxWorkers,
                               affordable, 1 + (workload.footprint_bytes / kBytesPerWorker)});
  return workload.sequential || wanted == 0 ? 1 : static_cast<unsigned>(wanted);
}

// A response is written to its slot as it arrives, and a worker's time goes to the network, not to
// the device. So the budget buys more workers before it buys them second slots.
Sizing size_for_network(const Workload& workload, const TransferOptions& options,
                        std::uint64_t inflater_bytes) {
  const std::uint64_t budget = options.host_budget;
  const std::uint64_t scratches = workload.inflates || workload.needs_scratch ? 1 : 0;
  const std::uint64_t share_bytes = budget / (1 + scratches);
  // A small read is still spread over several requests, and finds the slots that local files use.
  const std::uint64_t useful_bytes =
      std::max<std::uint64_t>(slot_bytes_within(budget), workload.footprint_bytes / 4);
  // Requests grow to a good size, then in number, and only then further.
  const std::size_t request_bytes = std::bit_floor(
      std::min({share_bytes / 8, std::max(kGoodRequestBytes, share_bytes / 2 / kMaxWorkers),
                kMaxRequestBytes, useful_bytes}));
  // The network library holds what has arrived and is not yet written.
  const std::uint64_t other_bytes = (request_bytes / 8) + inflater_bytes;
  const unsigned workers =
      count_workers(workload, options, kMaxWorkers,
                    (budget - request_bytes) / (((1 + scratches) * request_bytes) + other_bytes));
  const std::uint64_t staging_bytes = budget - (workers * other_bytes);
  return {.workers = workers,
          .slots = static_cast<unsigned>(std::min<std::uint64_t>(
              (staging_bytes / request_bytes) - (scratches * workers), std::uint64_t{2} * workers)),
          .slot_bytes = request_bytes,
          .scratch_bytes = request_bytes,
          .staging_bytes = staging_bytes};
}

}  // namespace

std::size_t slot_bytes_within(std::uint64_t host_budget) {
  return std::bit_floor(
      std::clamp(host_budget / 32, std::min(kGoodSlotBytes, host_budget / 4), kMaxSlotBytes));
}

Sizing size_workers(const Workload& workload, const TransferOptions& options) {
  const std::uint64_t budget = options.host_budget;
  check_host_budget(budget);
  const std::uint64_t inflater_bytes = workload.inflates ? Inflater::kMemoryBytes : 0;
  if (workload.remote) return size_for_network(workload, options, inflater_bytes);

  // Slots get three quarters whether or not this transfer has any: the pool may hold them.
  const std::size_t slot_bytes = slot_bytes_within(budget);
  const std::uint64_t least_scratch_bytes = slot_bytes / 4;
  const auto slots = static_cast<unsigned>(std::min<std::uint64_t>(
      std::min(budget / 4 * 3, budget - Inflater::kMemoryBytes - least_scratch_bytes) / slot_bytes,
      std::uint64_t{2} * kMaxWorkers));
  const std::uint64_t rest_bytes = budget - (std::uint64_t{slots} * slot_bytes);
  // Asking takes a system call, which shows in a read of one small tensor.
  const unsigned cpus = workload.footprint_bytes < kBytesPerWorker ? 1 : usable_cpus();
  const unsigned workers = count_workers(
      workload, options, workload.cold ? kColdWorkers : cpus,
      std::min<std::uint64_t>(slots * 2 / 3, rest_bytes / (least_scratch_bytes + inflater_bytes)));
  return {.workers = workers,
          .slots = slots,
          .keeps_slots = true,
          .slot_bytes = slot_bytes,
          .scratch_bytes = std::bit_floor(
              std::min<std::uint64_t>(slot_bytes, (rest_bytes / workers) - inflater_bytes)),
          .staging_bytes = budget - (workers * inflater_bytes)};
}

unsigned Sizing::kept_slots() const {
  return keeps_slots ? std::min(slots, 2 * std::max(usable_cpus(), kColdWorkers)) : 0;
}

void check_host_budget(std::uint64_t host_budget) {
  if (host_budget < kMinHostBudget) {
    fail(ErrorKind::invalid_argument, "host_budget is {} bytes; it must be at least {} KiB",
         host_budget, kMinHostBudget >> 10);
  }
}

}  // namespace tensorlift
