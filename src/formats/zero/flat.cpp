#include "formats/zero/flat.h"

#include <algorithm>

namespace tensorlift::zero {
namespace {

const Source& rank_source(const ReadContext& context, const std::string& name) {
  const Source* source = context.keep_sibling(name);
  if (source == nullptr) corrupt("the file {} is missing; ZeRO needs every rank's", quote(name));
  return *source;
}

}  // namespace

RankFile::RankFile(const ReadContext& context, const std::string& name)
    : source(rank_source(context, name)), verify_(context.options.verify) {
  naming_file(source.name(), [&] {
    read_inner_zip(manifest, Extent::plain(source, 0, source.size()), context.options);
  });
}

StoredBox RankFile::box(const Dense& dense) {
  std::shared_ptr<CheckedRecord>& record = records_[manifest.references[dense.reference].storage];
  if (!record) {
    record = std::make_shared<CheckedRecord>(manifest.storage_of(dense.reference).extent, verify_);
  }
  return box_of(manifest, dense, verify_, record);
}

void Flat::append(RankFile& file, NodeId tensor) {
  const Dense& dense = stored_tensor(file.manifest, tensor);
  if (dense.count == 0) return;
  if (!runs_.empty() && dense.dtype != dtype_) corrupt("the shares of the weights differ in dtype");
  dtype_ = dense.dtype;
  StoredBox stored = file.box(dense);
  if (!stored.strides.empty()) corrupt("a share of the weights is not contiguous");
  runs_.push_back({size(), checked_add(size(), dense.count), std::move(stored)});
}

void Flat::take(std::uint64_t first, std::uint64_t count, std::vector<Box>& boxes) const {
  if (checked_add(first, count) > size()) {
    corrupt("it ends at element {} of the ranks' shares, which have {}", first + count, size());
  }
  const std::uint64_t width = element_bytes(dtype_);
  for (auto run = std::ranges::upper_bound(runs_, first, {}, &Run::end); count > 0; ++run) {
    const std::uint64_t taken = std::min(count, run->end - first);
    StoredBox stored = run->stored;
    stored.offset_bytes += (first - run->begin) * width;
    stored.record->want(taken * width);
    const std::int64_t at = boxes.empty() ? 0 : boxes.back().offsets[0] + boxes.back().sizes[0];
    const Source* file = &stored.record->file();
    boxes.push_back({{at}, {static_cast<std::int64_t>(taken)}, file, [stored] { return stored; }});
    first += taken;
    count -= taken;
  }
}

}  // namespace tensorlift::zero
