#include "plan/plan.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <unordered_map>

#include "base/system.h"

namespace tensorlift {
namespace {

constexpr std::uint64_t kKiB = 1024;
constexpr std::uint64_t kMiB = kKiB * kKiB;

// Small slots stay in cache, and pinning takes time in proportion to the size of the ring.
constexpr std::uint64_t kMaxBufferBytes = 2 * kMiB;
constexpr std::uint64_t kMaxRingBytes = 32 * kMiB;
// Rather fewer workers than slots below this size.
constexpr std::uint64_t kGoodBufferBytes = 256 * kKiB;
constexpr unsigned kMaxWorkers = 16;
constexpr std::uint64_t kMinColdBytes = 8 * kMiB;
constexpr std::size_t kColdSamples = 8;
// As many as can have slots of a whole huge page, which a disk fills several times faster.
constexpr unsigned kColdWorkers = kMaxRingBytes / 2 / kMaxBufferBytes;
// A request has a round trip to pay for.
constexpr std::uint64_t kGoodRequestBytes = 2 * kMiB;
constexpr std::uint64_t kMaxRequestBytes = 16 * kMiB;
constexpr std::uint64_t kMaxBatchBytes = 512 * kKiB;
constexpr std::uint64_t kMaxGapBytes = 8 * kKiB;

Demand measure_demand(const Manifest& manifest, std::span<const Block> blocks) {
  constexpr std::uint64_t kHeaderBytes = 256;  // A batch reads the headers between its records.
  Demand demand;
  for (const Block& block : blocks) {
    const Extent& extent = manifest.storages[block.storage].extent;
    demand.footprint_bytes += std::max(block.size_bytes, block.buffer_bytes()) + kHeaderBytes;
    demand.inflates |= extent.deflated;
    demand.casts |= block.is_cast();
    demand.sequential |= extent.source->is_sequential();
    demand.remote |= extent.source->is_remote();
  }
  const std::size_t samples = demand.footprint_bytes < kMinColdBytes ? 0 : kColdSamples;
  for (std::size_t i = 0; i < samples && !demand.cold; ++i) {
    const Block& block = blocks[i * blocks.size() / samples];
    const Extent& extent = manifest.storages[block.storage].extent;
    if (extent.deflated) continue;
    const std::uint64_t offset =
        extent.file_offset + block.offset_bytes + (block.size_bytes / samples * i);
    demand.cold = extent.source->is_cold(offset, std::min(kMiB, extent.source->size() - offset));
  }
  return demand;
}

// The blocks that have data, by device, then as they lie in the files.
std::vector<std::uint32_t> reading_order(const Manifest& manifest, std::span<const Block> blocks) {
  std::unordered_map<const Source*, std::size_t> ranks;
  for (const auto& source : manifest.sources) ranks.emplace(source.get(), ranks.size());
  std::vector<std::tuple<std::uint32_t, std::size_t, std::uint64_t, std::uint32_t>> keys;
  for (std::uint32_t id = 0; id < blocks.size(); ++id) {
    const Block& block = blocks[id];
    if (block.size_bytes == 0) continue;
    const Extent& extent = manifest.storages[block.storage].extent;
    keys.emplace_back(block.device, ranks[extent.source], extent.file_offset + block.offset_bytes,
                      id);
  }
  if (!std::ranges::is_sorted(keys)) std::ranges::sort(keys);
  std::vector<std::uint32_t> order;
  order.reserve(keys.size());
  for (const auto& key : keys) order.push_back(std::get<3>(key));
  return order;
}

class Cutter {
 public:
  explicit Cutter(Plan& plan) : plan_(plan) {}

  void add(std::uint32_t id, const Block& block, const Extent& extent) {
    if (plan_.lanes.empty() || plan_.lanes.back().device != block.device) {
      plan_.lanes.push_back({block.device, {}});
    }
    std::vector<Job>& jobs = plan_.lanes.back().jobs;
    const std::uint64_t step = extent.deflated ? block.size_bytes : plan_.piece_bytes(block);
    for (std::uint64_t done = 0; done < block.size_bytes; done += step) {
      const std::uint64_t size = std::min(step, block.size_bytes - done);
      const Job job{extent.source,
                    extent.file_offset + block.offset_bytes + done,
                    size,
                    plan_.spans.size(),
                    1,
                    extent.deflated,
                    block.is_cast()};
      const std::uint64_t output = round_up(block.converted(size), kOutputAlignment);
      plan_.spans.push_back({id, done, size});
      if (jobs.empty() || !can_follow(jobs.back(), job, output)) {
        jobs.push_back(job);
        output_bytes_ = output;
        continue;
      }
      Job& batch = jobs.back();
      batch.size_bytes = job.file_offset + size - batch.file_offset;
      batch.casts |= job.casts;
      ++batch.span_count;
      output_bytes_ += output;
    }
  }

 private:
  bool can_follow(const Job& batch, const Job& next, std::uint64_t next_output) const {
    const std::uint64_t end = batch.file_offset + batch.size_bytes;
    const std::uint64_t most = next.source->is_remote() ? kMaxRequestBytes : kMaxBatchBytes;
    return batch.source == next.source && !batch.inflates && !next.inflates &&
           next.file_offset >= end && next.file_offset - end <= kMaxGapBytes &&
           next.file_offset + next.size_bytes - batch.file_offset <=
               std::min<std::uint64_t>(most, plan_.payload_bytes()) &&
           output_bytes_ + next_output <= plan_.payload_bytes();
  }

  Plan& plan_;
  std::uint64_t output_bytes_ = 0;  // Of the last job.
};

}  // namespace

std::uint64_t Plan::piece_bytes(const Block& block) const {
  const std::size_t saved = element_bytes(block.saved);
  return payload_bytes() / std::max(saved, element_bytes(block.dtype)) * saved;
}

void check_host_budget(std::uint64_t host_budget) {
  if (host_budget < kMinHostBudget) {
    fail(ErrorKind::invalid_argument, "host_budget is {} bytes; it must be at least {} KiB",
         host_budget, kMinHostBudget / kKiB);
  }
}

Sizing size_workers(const Demand& demand, const TransferOptions& options) {
  check_host_budget(options.host_budget);
  // A network library holds a request's bytes twice: as they arrive, and joined.
  const std::uint64_t buffers =
      (demand.inflates || demand.casts ? 3U : 2U) + (demand.remote ? 2U : 0U);
  const std::uint64_t fixed = demand.inflates ? Inflater::kMemoryBytes : 0;
  const unsigned useful =
      demand.remote ? kMaxWorkers : (demand.cold ? kColdWorkers : usable_cpus());
  const unsigned allowed = options.threads != 0 ? options.threads : useful;
  const std::uint64_t good = demand.remote ? kGoodRequestBytes : kGoodBufferBytes;
  const std::uint64_t affordable = options.host_budget / (buffers * good + fixed);
  const auto wanted = std::min<std::uint64_t>(
      {allowed, kMaxWorkers, affordable, 1 + (demand.footprint_bytes / kMiB)});
  const unsigned workers = demand.sequential || wanted == 0 ? 1 : static_cast<unsigned>(wanted);
  const std::uint64_t most =
      demand.remote ? kMaxRequestBytes : std::min(kMaxRingBytes / 2 / workers, kMaxBufferBytes);
  return {workers, std::bit_floor(std::min<std::uint64_t>(
                       {(options.host_budget / workers - fixed) / buffers, most,
                        2 * (demand.footprint_bytes + (2 * kDirectAlignment))}))};
}

Plan make_plan(const Manifest& manifest, std::span<const Block> blocks,
               const TransferOptions& options) {
  const Sizing sizing = size_workers(measure_demand(manifest, blocks), options);
  Plan plan;
  plan.workers = sizing.workers;
  plan.buffer_bytes = sizing.buffer_bytes;
  for (const Block& block : blocks) plan.total_bytes += block.size_bytes;
  Cutter cutter(plan);
  for (const std::uint32_t id : reading_order(manifest, blocks)) {
    cutter.add(id, blocks[id], manifest.storages[blocks[id].storage].extent);
  }
  return plan;
}

}  // namespace tensorlift
