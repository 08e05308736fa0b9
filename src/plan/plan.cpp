#include "plan/plan.h"

#include <algorithm>
#include <tuple>
#include <unordered_map>

namespace tensorlift {
namespace {

constexpr std::uint64_t kKiB = 1024;
constexpr std::uint64_t kMiB = kKiB * kKiB;

constexpr std::uint64_t kMinColdBytes = 8 * kMiB;
constexpr std::size_t kColdSamples = 8;
constexpr std::uint64_t kMaxBatchBytes = 512 * kKiB;
constexpr std::uint64_t kMaxGapBytes = 8 * kKiB;

Workload measure_workload(const Manifest& manifest, std::span<const Block> blocks) {
  constexpr std::uint64_t kHeaderBytes = 256;  // A batch reads the headers between its records.
  Workload workload;
  for (const Block& block : blocks) {
    const Extent& extent = manifest.storages[block.storage].extent;
    workload.footprint_bytes += std::max(block.size_bytes, block.buffer_bytes()) + kHeaderBytes;
    workload.inflates |= extent.deflated;
    workload.needs_scratch |= block.is_cast();
    workload.sequential |= extent.source->is_sequential();
    workload.remote |= extent.source->is_remote();
  }
  const std::size_t samples = workload.footprint_bytes < kMinColdBytes ? 0 : kColdSamples;
  for (std::size_t i = 0; i < samples && !workload.cold; ++i) {
    const Block& block = blocks[i * blocks.size() / samples];
    const Extent& extent = manifest.storages[block.storage].extent;
    if (extent.deflated) continue;
    const std::uint64_t offset =
        extent.file_offset + block.offset_bytes + (block.size_bytes / samples * i);
    workload.cold = extent.source->is_cold(offset, std::min(kMiB, extent.source->size() - offset));
  }
  return workload;
}

// The blocks that have data, by device, then as they lie in the files.
std::vector<std::uint32_t> reading_order(const Manifest& manifest, std::span<const Block> blocks) {
  if (blocks.size() == 1 && blocks[0].size_bytes != 0) return {0};  // Whatever the count of files.
  std::unordered_map<const Source*, std::size_t> ranks;
  for (const auto& source : manifest.sources) ranks.emplace(source.get(), ranks.size());
  std::vector<std::tuple<std::uint32_t, std::size_t, std::uint64_t, std::uint32_t>> keys;
  keys.reserve(blocks.size());
  for (std::uint32_t id = 0; id < blocks.size(); ++id) {
    const Block& block = blocks[id];
    if (block.size_bytes == 0) continue;
    const Extent& extent = manifest.storages[block.storage].extent;
    keys.emplace_back(block.device, ranks.try_emplace(extent.source, ranks.size()).first->second,
                      extent.file_offset + block.offset_bytes, id);
  }
  if (!std::ranges::is_sorted(keys)) std::ranges::sort(keys);
  std::vector<std::uint32_t> order;
  order.reserve(keys.size());
  for (const auto& key : keys) order.push_back(std::get<3>(key));
  return order;
}

class JobBuilder {
 public:
  JobBuilder(Plan& plan, bool is_cold) : plan_(plan), is_cold_(is_cold) {}

  void add(std::uint32_t id, const Block& block, const Extent& extent) {
    if (plan_.job_lists.empty() || plan_.job_lists.back().device != block.device) {
      plan_.job_lists.push_back({block.device, {}});
    }
    std::vector<Job>& jobs = plan_.job_lists.back().jobs;
    const std::uint64_t step = extent.deflated ? block.size_bytes : plan_.piece_bytes(block);
    // A shorter first piece lets the others start on pages of the file, as direct reads do.
    const std::uint64_t lead = (extent.file_offset + block.offset_bytes) % kDirectAlignment;
    const bool aligns = is_cold_ && !extent.deflated && block.size_bytes > step &&
                        step % kDirectAlignment == 0 && lead % element_bytes(block.saved) == 0;
    for (std::uint64_t done = 0, size = 0; done < block.size_bytes; done += size) {
      size = std::min(step - (aligns && done == 0 ? lead : 0), block.size_bytes - done);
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
               std::min<std::uint64_t>(most, payload_of(plan_.sizing.scratch_bytes)) &&
           output_bytes_ + next_output <= plan_.job_bytes;
  }

  Plan& plan_;
  bool is_cold_;
  std::uint64_t output_bytes_ = 0;  // Of the last job.
};

}  // namespace

std::uint64_t Plan::piece_bytes(const Block& block) const {
  const std::size_t saved = element_bytes(block.saved);
  return job_bytes / std::max(saved, element_bytes(block.dtype)) * saved;
}

Plan make_plan(const Manifest& manifest, std::span<const Block> blocks,
               const TransferOptions& options, bool compares) {
  Workload workload = measure_workload(manifest, blocks);
  workload.needs_scratch |= compares;
  Plan plan;
  plan.sizing = size_workers(workload, options);
  // A direct read takes a whole job at once, and may have to go to scratch.
  plan.job_bytes = payload_of(workload.cold ? plan.sizing.scratch_bytes : plan.sizing.slot_bytes);
  for (const Block& block : blocks) plan.total_bytes += block.size_bytes;
  plan.spans.reserve(blocks.size());
  JobBuilder builder(plan, workload.cold);
  for (const std::uint32_t id : reading_order(manifest, blocks)) {
    builder.add(id, blocks[id], manifest.storages[blocks[id].storage].extent);
  }
  return plan;
}

}  // namespace tensorlift
