#include "transfer/transfer.h"

#include <algorithm>

#include "base/crc32.h"
#include "base/thread_pool.h"
#include "derived/derived_source.h"
#include "platform/memory.h"
#include "transfer/worker.h"

namespace tensorlift {
namespace {

// Two threads that fault on one huge page each clear a copy of it. Runs of jobs keep them apart.
constexpr std::size_t kMostHostJobsPerClaim = 32;

bool is_host(const Device* device) {
  return device != nullptr && device->caps().host_addressable;
}

void prepare_buffers(std::span<const Block> blocks, std::span<const Buffer> buffers,
                     std::span<Device* const> devices, bool are_written) {
  std::vector<bool> on_host;
  for (const Device* device : devices) on_host.push_back(is_host(device));
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    if (devices[blocks[i].device] == nullptr) continue;
    if (buffers[i].size_bytes < blocks[i].buffer_bytes()) {
      fail(ErrorKind::device, "a buffer has {} bytes, but {} are needed", buffers[i].size_bytes,
           blocks[i].buffer_bytes());
    }
    if (are_written && on_host[blocks[i].device]) {
      prefer_huge_pages({reinterpret_cast<std::byte*>(buffers[i].handle), buffers[i].size_bytes});
    }
  }
}

// Each worker starts on a device of its own, where there are several, and then helps with the
// others.
void work(TransferContext& context, std::span<Device* const> devices,
          std::vector<std::atomic<std::size_t>>& next_jobs, unsigned number) {
  const Plan& plan = context.plan;
  for (std::size_t turn = 0; turn < plan.job_lists.size(); ++turn) {
    const std::size_t list = (number + turn) % plan.job_lists.size();
    const std::vector<Job>& jobs = plan.job_lists[list].jobs;
    Device* const device = devices[plan.job_lists[list].device];
    const std::size_t most = is_host(device) ? kMostHostJobsPerClaim : 1;
    Worker worker(context, number, device);
    for (std::size_t taken = 0; (taken = next_jobs[list]) < jobs.size();) {
      // Shorter towards the end, so that all workers finish together.
      const std::size_t claim =
          std::clamp<std::size_t>((jobs.size() - taken) / plan.sizing.workers / 2, 1, most);
      const std::size_t first = next_jobs[list].fetch_add(claim);
      for (std::size_t job = first; job < std::min(first + claim, jobs.size()); ++job) {
        if (context.group.stopping()) return;
        worker.run(jobs[job]);
      }
    }
    worker.finish();
  }
}

bool checks_itself(const TransferContext& context, const Block& block) {
  if (!context.verify || !context.manifest.derived_sources) return false;
  const auto* source = dynamic_cast<const DerivedSource*>(context.storage_of(block).extent.source);
  return source != nullptr && block.size_bytes == source->size() && source->is_checked();
}

// Returns the bytes that checksums covered.
std::uint64_t check_checksums(const TransferContext& context) {
  std::uint64_t verified_bytes = 0;
  std::uint32_t crc = 0;
  for (std::size_t i = 0; i < context.plan.spans.size(); ++i) {
    const Span& span = context.plan.spans[i];
    const Block& block = context.blocks[span.block];
    if (span.block_offset == 0 && checks_itself(context, block)) verified_bytes += block.size_bytes;
    if (!context.verifies(block)) continue;
    crc = span.block_offset == 0 ? context.span_crcs[i]
                                 : crc32_join(crc, context.span_crcs[i], span.size_bytes);
    if (span.block_offset + span.size_bytes < block.size_bytes) continue;
    try {
      check_crc32(context.storage_of(block).extent.crc.value_or(0), crc);
    } catch (const Error& error) {
      throw context.named(error, span.block, false);
    }
    verified_bytes += block.size_bytes;
  }
  return verified_bytes;
}

void check_sources(const Plan& plan) {
  std::unordered_set<const Source*> files;
  const Source* last = nullptr;
  for (const JobList& list : plan.job_lists) {
    for (const Job& job : list.jobs) {
      if (std::exchange(last, job.source) != job.source)
        DerivedSource::add_files(*job.source, files);
    }
  }
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): any changed file will do.
  for (const Source* file : files) naming_file(file->name(), [&] { file->check_unchanged(); });
}

TransferStats run(const Manifest& manifest, std::span<const Block> blocks,
                  std::span<const Buffer> buffers, std::span<Device* const> devices,
                  const TransferOptions& options, std::span<std::atomic<bool>> differs,
                  OverflowLog* overflows) {
  const Plan plan = make_plan(manifest, blocks, options, !differs.empty());
  prepare_buffers(blocks, buffers, devices, differs.empty());
  const auto report = [&](std::uint64_t done_bytes) {
    if (options.progress) options.progress(done_bytes, plan.total_bytes);
  };
  report(0);
  TransferContext context{manifest, blocks, buffers, plan, options.verify, differs, overflows};
  std::vector<std::atomic<std::size_t>> next_jobs(plan.job_lists.size());
  context.group.run([&](unsigned number) { work(context, devices, next_jobs, number); },
                    [&] { report(context.done_bytes); });
  for (const JobList& list : plan.job_lists) {
    if (Device* device = devices[list.device]) context.group.keep_slots_for(*device);
  }
  check_sources(plan);
  const std::uint64_t verified_bytes = check_checksums(context);
  report(plan.total_bytes);
  return {plan.total_bytes, verified_bytes, context.direct_bytes, plan.sizing.workers};
}

}  // namespace

TransferStats transfer(const Manifest& manifest, std::span<const Block> blocks,
                       std::span<const Buffer> buffers, std::span<Device* const> devices,
                       const TransferOptions& options, OverflowLog* overflows) {
  return run(manifest, blocks, buffers, devices, options, {}, overflows);
}

std::vector<bool> find_differences(const Manifest& manifest, std::span<const Block> blocks,
                                   std::span<const Buffer> buffers,
                                   std::span<Device* const> devices,
                                   const TransferOptions& options) {
  std::vector<std::atomic<bool>> differs(blocks.size());
  run(manifest, blocks, buffers, devices, options, differs, nullptr);
  return {differs.begin(), differs.end()};
}

void empty_cache() {
  release_idle_staging();
  stop_idle_threads();
}

}  // namespace tensorlift
