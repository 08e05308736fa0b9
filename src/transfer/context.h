// What the workers of one transfer share.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "manifest/index.h"
#include "plan/plan.h"
#include "transfer/overflow.h"
#include "transfer/worker_group.h"

namespace tensorlift {

struct TransferContext {
  const Manifest& manifest;
  std::span<const Block> blocks;
  std::span<const Buffer> buffers;
  const Plan& plan;
  bool verify;
  // For each block, if buffers are to be compared with the file instead of filled.
  std::span<std::atomic<bool>> differs;
  OverflowLog* overflows;  // May be null.
  std::vector<std::uint32_t> span_crcs = std::vector<std::uint32_t>(plan.spans.size());
  std::atomic<std::uint64_t> done_bytes = 0;
  std::atomic<std::uint64_t> direct_bytes = 0;
  WorkerGroup group{plan.sizing, plan.total_bytes};

  bool compares() const { return !differs.empty(); }

  const Storage& storage_of(const Block& block) const { return manifest.storages[block.storage]; }

  // A checksum covers a whole storage, so a part of one cannot be checked.
  bool verifies(const Block& block) const {
    const Extent& extent = storage_of(block).extent;
    return verify && extent.crc && block.size_bytes == extent.size_bytes;
  }

  // The error, with the block's tensor and its file named.
  Error named(const Error& error, std::uint32_t block, bool batched) const {
    return error
        .about(describe_storage(manifest, blocks[block].storage) +
               (batched ? ", or one batched with it" : ""))
        .in_file(storage_of(blocks[block]).extent.source->name());
  }

  Error named(const Error& error, const Job& job) const {
    return named(error, plan.spans[job.first_span].block, job.span_count > 1);
  }

  template <class Work>
  void naming(const Job& job, const Work& work) const {
    try {
      work();
    } catch (const Error& error) {
      throw named(error, job);
    }
  }
};

}  // namespace tensorlift
