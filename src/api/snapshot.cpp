#include "api/snapshot.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/crc32.h"
#include "base/dtype_traits.h"
#include "manifest/arrays.h"
#include "manifest/index.h"
#include "transfer/worker_group.h"

namespace tensorlift {
namespace {

// A source and its guard. It does not check that the file is unchanged: checksums do.
class PreservedSource final : public Source {
 public:
  PreservedSource(std::shared_ptr<Source> base, std::shared_ptr<void> guard)
      : Source(base->name()), base_(std::move(base)), guard_(std::move(guard)) {}

  std::uint64_t size() const override { return base_->size(); }

  void read_at(std::uint64_t offset, std::span<std::byte> out) const override {
    base_->read_at(offset, out);
  }

  bool is_sequential() const override { return base_->is_sequential(); }

  bool is_cold(std::uint64_t offset, std::uint64_t size_bytes) const override {
    return base_->is_cold(offset, size_bytes);
  }

  bool read_direct(std::uint64_t offset, std::span<std::byte> out) const override {
    return base_->read_direct(offset, out);
  }

 private:
  std::shared_ptr<Source> base_;
  std::shared_ptr<void> guard_;
};

// Preserves each source of a manifest when it is first asked for.
class PreservedSources {
 public:
  PreservedSources(const Manifest& whole, Manifest& snapshot) : snapshot_(snapshot) {
    for (const auto& source : whole.sources) untried_[source.get()] = source;
  }

  // Null if `source` cannot be preserved.
  const Source* find(const Source* source) {
    const Source*& preserved = preserved_[source];
    if (auto untried = untried_.extract(source)) {
      if (std::shared_ptr<void> guard = source->preserve()) {
        snapshot_.sources.push_back(
            std::make_shared<PreservedSource>(std::move(untried.mapped()), std::move(guard)));
        preserved = snapshot_.sources.back().get();
      }
    }
    return preserved;
  }

 private:
  Manifest& snapshot_;
  std::unordered_map<const Source*, std::shared_ptr<Source>> untried_;
  std::unordered_map<const Source*, const Source*> preserved_;
};

// The bytes of the tensor and no others, so that a checksum of them covers each load.
std::optional<Extent> own_extent(const Manifest& manifest, const Dense& dense) {
  if (!dense.is_plain() || dense.count != dense.reach) return std::nullopt;
  const Extent& whole = manifest.storage_of(dense.reference).extent;
  const std::uint64_t width = element_bytes(dense.dtype);
  if (dense.count == 0) return Extent::plain(*whole.source, whole.file_offset, 0);
  if (dense.count * width == whole.size_bytes && (whole.crc || !whole.deflated)) return whole;
  if (whole.deflated) return std::nullopt;
  const std::uint64_t start =
      manifest.references[dense.reference].offset_bytes + (dense.offset * width);
  return Extent::plain(*whole.source, whole.file_offset + start, dense.count * width);
}

void add_missing_checksums(Manifest& manifest, const TransferOptions& options) {
  constexpr std::uint64_t kPieceBytes = std::uint64_t{16} << 20;

  struct Piece {
    Extent* extent;
    std::uint64_t offset;
    std::uint64_t size_bytes;
    std::uint32_t crc = 0;
  };

  std::vector<Piece> pieces;
  Workload workload{.needs_scratch = true};
  for (Storage& storage : manifest.storages) {
    Extent& extent = storage.extent;
    if (extent.crc) continue;
    extent.crc = 0;
    for (std::uint64_t done = 0; done < extent.size_bytes; done += kPieceBytes) {
      pieces.push_back({&extent, done, std::min(kPieceBytes, extent.size_bytes - done)});
    }
    workload.footprint_bytes += extent.size_bytes;
    workload.sequential |= extent.source->is_sequential();
  }
  if (pieces.empty()) return;

  WorkerGroup group(size_workers(workload, options), workload.footprint_bytes);
  std::atomic<std::size_t> next = 0;
  const auto work = [&](unsigned /*worker*/) {
    std::vector<std::byte> scratch(group.sizing().scratch_bytes);
    for (std::size_t i = 0; !group.stopping() && (i = next++) < pieces.size();) {
      Piece& piece = pieces[i];
      const Source& source = *piece.extent->source;
      for (std::uint64_t done = 0; done < piece.size_bytes; done += scratch.size()) {
        const auto bytes = std::span(scratch).first(
            std::min<std::uint64_t>(scratch.size(), piece.size_bytes - done));
        naming_file(source.name(), [&] {
          source.read_at(piece.extent->file_offset + piece.offset + done, bytes);
        });
        piece.crc = crc32_update(piece.crc, bytes);
      }
    }
  };
  group.run(work, [&] {
    if (options.progress) options.progress(0, 0);
  });
  for (const Piece& piece : pieces) {
    std::optional<std::uint32_t>& crc = piece.extent->crc;
    crc = piece.offset == 0 ? piece.crc : crc32_join(crc.value_or(0), piece.crc, piece.size_bytes);
  }
}

}  // namespace

std::shared_ptr<const Manifest> snapshot_manifest(const Manifest& whole,
                                                  std::span<const std::string> names,
                                                  const TransferOptions& options) {
  const auto snapshot = std::make_shared<Manifest>();
  snapshot->name = whole.name;
  snapshot->format = Format::safetensors;
  naming_file(whole.name, [&] {
    PreservedSources sources(whole, *snapshot);
    std::vector<NodeId> items;
    for (const std::string& name : names) {
      const std::uint32_t id = whole.index().tensor(name).dense;
      if (id == kNone) continue;
      const Dense& dense = whole.tensors[id];
      std::optional<Extent> extent = own_extent(whole, dense);
      if (extent) extent->source = sources.find(extent->source);
      if (!extent || extent->source == nullptr) continue;
      const auto shape = whole.shape(dense);
      items.push_back(snapshot->graph.add_text(pickle::Kind::string, name));
      items.push_back(add_array(*snapshot, {name, dense.dtype, {shape.begin(), shape.end()}},
                                whole.strides(dense), *extent));
      snapshot->storages.back().big_endian = whole.storage_of(dense.reference).big_endian;
    }
    set_root_dict(*snapshot, items);
    add_missing_checksums(*snapshot, options);
  });
  return snapshot;
}

}  // namespace tensorlift
