#include "formats/inner.h"

#include "derived/derived_source.h"
#include "formats/zip/reader.h"
#include "manifest/rebuild.h"
#include "source/cursor.h"

namespace tensorlift {

NodeId read_inner_zip(Manifest& manifest, const Extent& range, const OpenOptions& options) {
  if (range.deflated) {
    fail(ErrorKind::unsupported, "it is an archive that is compressed inside another");
  }
  const RangeSource source(*range.source, range.file_offset, range.size_bytes);
  const std::size_t first = manifest.storages.size();
  read_torch_save(manifest, source, options);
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
