#include "formats/inner.h"

#include "base/bytes.h"
#include "derived/derived_source.h"
#include "formats/zip/reader.h"
#include "manifest/rebuild.h"
#include "source/cursor.h"

namespace tensorlift {
namespace {

// An archive's description lies at its two ends. Fetching those whole saves a dozen requests.
class EndsInMemory final : public DerivedSource {
 public:
  explicit EndsInMemory(const Source& base)
      : DerivedSource(base),
        base_(base),
        head_(read_range(base, 0, base.size() <= 2 * kEndBytes ? base.size() : kEndBytes,
                         "its data")),
        tail_start_(base.size() == head_.size() ? base.size() : base.size() - kEndBytes),
        tail_(read_range(base, tail_start_, base.size() - tail_start_, "its data")) {}

  std::uint64_t size() const override { return base_.size(); }

  void read_at(std::uint64_t offset, std::span<std::byte> out) const override {
    if (offset + out.size() <= head_.size()) {
      std::ranges::copy(bytes_of(head_).subspan(offset, out.size()), out.begin());
    } else if (offset >= tail_start_) {
      std::ranges::copy(bytes_of(tail_).subspan(offset - tail_start_, out.size()), out.begin());
    } else {
      base_.read_at(offset, out);
    }
  }

 private:
  static constexpr std::uint64_t kEndBytes = std::uint64_t{16} << 10;

  const Source& base_;
  std::string head_;
  std::uint64_t tail_start_;
  std::string tail_;
};

}  // namespace

NodeId read_inner_zip(Manifest& manifest, const Extent& range, const OpenOptions& options) {
  if (range.deflated) {
    fail(ErrorKind::unsupported, "it is an archive that is compressed inside another");
  }
  const RangeSource source(*range.source, range.file_offset, range.size_bytes);
  const std::size_t first = manifest.storages.size();
  if (source.is_remote()) {
    read_torch_save(manifest, EndsInMemory(source), options);
  } else {
    read_torch_save(manifest, source, options);
  }
  for (Storage& storage : std::span(manifest.storages).subspan(first)) {
    storage.extent.source = range.source;
    storage.extent.file_offset += range.file_offset;
  }
  manifest.pickle.reset();
  return manifest.root;
}

const Dense& stored_tensor(const Manifest& manifest, NodeId node) {
  const auto value = tensor_at(manifest, node);
  if (!value) corrupt("something other than a tensor stands in its place");
  if (value->dense == kNone || !manifest.tensors[value->dense].is_plain()) {
    fail(ErrorKind::unsupported, "it is not a plain dense tensor");
  }
  const Dense& dense = manifest.tensors[value->dense];
  const Storage& storage = manifest.storage_of(dense.reference);
  if (storage.big_endian || storage.extent.deflated) {
    fail(ErrorKind::unsupported, "its data is big-endian or compressed");
  }
  if (dense.count > dense.reach) fail(ErrorKind::unsupported, "its elements overlap");
  return dense;
}

StoredBox box_of(const Manifest& manifest, const Dense& dense, bool verify,
                 std::shared_ptr<CheckedRecord> record) {
  const std::uint64_t width = element_bytes(dense.dtype);
  if (!record) {
    record = std::make_shared<CheckedRecord>(manifest.storage_of(dense.reference).extent, verify);
    record->want(dense.reach * width);
  }
  StoredBox box{std::move(record),
                manifest.references[dense.reference].offset_bytes + (dense.offset * width)};
  const auto strides = manifest.strides(dense);
  if (!is_contiguous(manifest.shape(dense), strides))
    box.strides.assign(strides.begin(), strides.end());
  return box;
}

}  // namespace tensorlift
