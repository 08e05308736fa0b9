#include "slicing/slices.h"

#include <algorithm>
#include <numeric>

#include "manifest/arrays.h"
#include "manifest/index.h"
#include "slicing/gather_source.h"

namespace tensorlift {
namespace {

struct Packing {
  Runs runs;  // From the start of the storage.
  std::uint64_t size_bytes = 0;
  std::uint64_t end_bytes = 0;  // Just past the last run.
  bool goes_backwards = false;
  std::vector<std::int64_t> strides;  // Of the packed elements.
};

Packing pack(const Slice& slice, std::uint64_t start_bytes, std::uint64_t width) {
  if (slice.shape.size() != slice.strides.size() ||
      std::ranges::any_of(slice.shape, [](std::int64_t size) { return size < 0; }) ||
      std::ranges::any_of(slice.strides, [](std::int64_t stride) { return stride < 0; })) {
    fail(ErrorKind::invalid_argument, "the slice is malformed");
  }
  std::vector<std::size_t> axes(slice.shape.size());
  std::iota(axes.rbegin(), axes.rend(), 0);
  std::ranges::stable_sort(axes, {}, [&](std::size_t axis) { return slice.strides[axis]; });

  const std::uint64_t first = checked_add(start_bytes, checked_multiply(slice.offset, width));
  Packing packing{{first, width, {}}, width, checked_add(first, width), false, slice.strides};
  std::vector<Repeat>& repeats = packing.runs.repeats;
  for (const std::size_t axis : axes) {
    const auto count = static_cast<std::uint64_t>(slice.shape[axis]);
    const auto stride = static_cast<std::uint64_t>(slice.strides[axis]);
    if (stride == 0 && count > 1) continue;  // An expanded axis stays one.
    packing.strides[axis] = static_cast<std::int64_t>(packing.size_bytes / width);
    if (count <= 1) continue;
    const std::uint64_t step = checked_multiply(stride, width);
    packing.goes_backwards |= step < packing.end_bytes - first;
    packing.end_bytes = checked_add(packing.end_bytes, checked_multiply(count - 1, step));
    packing.size_bytes = checked_multiply(packing.size_bytes, count);
    if (repeats.empty() && step == packing.runs.run_bytes) {
      packing.runs.run_bytes *= count;
    } else if (!repeats.empty() && step == repeats.back().count * repeats.back().stride_bytes) {
      repeats.back().count *= count;
    } else {
      repeats.push_back({count, step});
    }
  }
  if (std::ranges::count(slice.shape, 0) != 0) return {{}, 0, 0, false, packing.strides};
  return packing;
}

// Where the packed bytes are. Any source that this takes is added to `sources`.
Extent locate(const Extent& whole, Packing packing, std::vector<std::shared_ptr<Source>>& sources) {
  const bool is_one_run = packing.runs.repeats.empty();
  if (is_one_run && packing.size_bytes == whole.size_bytes) return whole;
  const Source* base = whole.source;
  if (whole.deflated) {
    if (packing.goes_backwards) {
      fail(ErrorKind::unsupported, "its elements overlap in a compressed record; read it whole");
    }
    base = sources.emplace_back(inflate_extent(whole, packing.end_bytes)).get();
  } else {
    packing.runs.file_offset += whole.file_offset;
  }
  if (is_one_run) return Extent::plain(*base, packing.runs.file_offset, packing.size_bytes);
  base = sources.emplace_back(gather_runs(*base, std::move(packing.runs))).get();
  return Extent::plain(*base, 0, packing.size_bytes);
}

NodeId add_slice(Manifest& sliced, const Manifest& whole, const Slice& slice) {
  const std::uint32_t id = whole.index().tensor(slice.name).dense;
  try {
    if (id == kNone || !whole.tensors[id].is_plain()) {
      fail(ErrorKind::unsupported, "it is not a plain dense tensor");
    }
    const Dense& dense = whole.tensors[id];
    const Reference& reference = whole.references[dense.reference];
    const Storage& storage = whole.storages[reference.storage];
    const Packing packing = pack(slice, reference.offset_bytes, element_bytes(dense.dtype));
    if (packing.end_bytes > reference.offset_bytes + reference.size_bytes) {
      fail(ErrorKind::invalid_argument, "the slice lies outside its storage");
    }
    const Extent extent = locate(storage.extent, packing, sliced.sources);
    const NodeId node =
        add_array(sliced, {slice.name, dense.dtype, slice.shape}, packing.strides, extent);
    sliced.storages.back().big_endian = storage.big_endian;
    return node;
  } catch (const Error& error) {
    throw error.about("tensor " + quote(slice.name));
  }
}

}  // namespace

std::shared_ptr<const Manifest> slice_manifest(const std::shared_ptr<const Manifest>& whole,
                                               std::span<const Slice> slices) {
  const auto sliced = std::make_shared<Manifest>();
  sliced->name = whole->name;
  sliced->format = Format::safetensors;
  sliced->sources = whole->sources;
  sliced->derived_sources = whole->derived_sources;
  std::vector<NodeId> items;
  std::vector<bool> kept;
  naming_file(whole->name, [&] {
    for (const Slice& slice : slices) {
      items.push_back(sliced->graph.add_text(pickle::Kind::string, slice.name));
      items.push_back(add_slice(*sliced, *whole, slice));
      kept.push_back(whole->keeps_dtype(whole->index().tensor(slice.name).dense));
    }
  });
  set_root_dict(*sliced, items);
  sliced->set_kept_dtypes(std::move(kept));
  return sliced;
}

}  // namespace tensorlift
