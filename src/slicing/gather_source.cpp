#include "slicing/gather_source.h"

#include <algorithm>
#include <mutex>

#include "derived/derived_source.h"

namespace tensorlift {
namespace {

constexpr std::uint64_t kBatchBytes = std::uint64_t{64} << 10;
constexpr std::uint64_t kRemoteBatchBytes = std::uint64_t{1} << 20;

// Reading across a gap of one cache line is cheaper than another call.
constexpr std::uint64_t kGapBytes = 64;

class GatherSource final : public DerivedSource {
 public:
  GatherSource(const Source& base, Runs runs)
      : DerivedSource(base), base_(base), runs_(std::move(runs)) {}

  std::uint64_t size() const override {
    std::uint64_t size_bytes = runs_.run_bytes;
    for (const Repeat& repeat : runs_.repeats) size_bytes *= repeat.count;
    return size_bytes;
  }

  void read_at(std::uint64_t offset, std::span<std::byte> out) const override {
    std::vector<std::byte> batch;
    while (!out.empty()) {
      const std::uint64_t run = offset / runs_.run_bytes;
      const std::uint64_t skipped = offset % runs_.run_bytes;
      const std::uint64_t count = skipped == 0 ? batched_runs(run, out.size()) : 1;
      std::uint64_t size_bytes = count * runs_.run_bytes;
      if (count <= 1) {
        size_bytes = std::min<std::uint64_t>(runs_.run_bytes - skipped, out.size());
        base_.read_at(start_of(run) + skipped, out.first(size_bytes));
      } else {
        const std::uint64_t stride = runs_.repeats[0].stride_bytes;
        batch.resize(((count - 1) * stride) + runs_.run_bytes);
        base_.read_at(start_of(run), batch);
        for (std::uint64_t i = 0; i < count; ++i) {
          std::copy_n(&batch[i * stride], runs_.run_bytes, &out[i * runs_.run_bytes]);
        }
      }
      offset += size_bytes;
      out = out.subspan(size_bytes);
    }
  }

 private:
  std::uint64_t start_of(std::uint64_t run) const {
    std::uint64_t file_offset = runs_.file_offset;
    for (const Repeat& repeat : runs_.repeats) {
      file_offset += run % repeat.count * repeat.stride_bytes;
      run /= repeat.count;
    }
    return file_offset;
  }

  // How many whole runs, from this one on, to read in one call, gaps and all.
  std::uint64_t batched_runs(std::uint64_t run, std::uint64_t wanted_bytes) const {
    if (runs_.repeats.empty()) return 1;
    const auto [count, stride] = runs_.repeats[0];
    const bool is_far = base_.is_remote();
    if (!is_far && stride > runs_.run_bytes + kGapBytes) return 1;
    return std::min({count - (run % count), wanted_bytes / runs_.run_bytes,
                     (is_far ? kRemoteBatchBytes : kBatchBytes) / stride});
  }

  const Source& base_;
  Runs runs_;
};

class InflatedSource final : public Source {
 public:
  explicit InflatedSource(const Extent& extent) : Source(extent.source->name()), extent_(extent) {}

  std::uint64_t size() const override { return extent_.size_bytes; }

  bool is_sequential() const override { return true; }

  void check_unchanged() const override { extent_.source->check_unchanged(); }

  void read_at(std::uint64_t offset, std::span<std::byte> out) const override {
    const std::lock_guard lock(mutex_);
    // Taken out for the length of the read, so that a failure leaves no half-advanced stream.
    std::unique_ptr<Inflater> inflater = std::move(inflater_);
    if (!inflater || offset < position_) {
      inflater = std::make_unique<Inflater>(extent_);
      position_ = 0;
    }
    std::vector<std::byte> skipped(std::min(offset - position_, kBatchBytes));
    for (; position_ < offset; position_ += skipped.size()) {
      skipped.resize(std::min<std::uint64_t>(skipped.size(), offset - position_));
      inflater->read(skipped);
    }
    inflater->read(out);
    position_ += out.size();
    if (position_ < last_bytes) inflater_ = std::move(inflater);
  }

  std::uint64_t last_bytes = 0;  // Past this nothing is wanted, so zlib's memory can go.

 private:
  Extent extent_;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<Inflater> inflater_;
  mutable std::uint64_t position_ = 0;
};

}  // namespace

std::shared_ptr<Source> gather_runs(const Source& base, Runs runs) {
  return std::make_shared<GatherSource>(base, std::move(runs));
}

std::shared_ptr<Source> inflate_extent(const Extent& extent, std::uint64_t wanted_bytes) {
  auto source = std::make_shared<InflatedSource>(extent);
  source->last_bytes = wanted_bytes;
  return source;
}

}  // namespace tensorlift
