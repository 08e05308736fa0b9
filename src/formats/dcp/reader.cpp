#include "formats/dcp/reader.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/dtype_traits.h"
#include "base/limits.h"
#include "base/text.h"
#include "derived/derived_source.h"
#include "formats/dcp/metadata.h"
#include "formats/dcp/nesting.h"
#include "formats/inner.h"
#include "formats/safetensors/reader.h"
#include "manifest/arrays.h"
#include "manifest/index.h"
#include "source/cursor.h"

namespace tensorlift {
namespace {

StoredBox checked_box(const Manifest& inner, NodeId node, const Array& wanted, bool verify) {
  const Dense& dense = stored_tensor(inner, node);
  if (dense.dtype != wanted.dtype || !std::ranges::equal(inner.shape(dense), wanted.shape)) {
    corrupt("a chunk is {} {}, where the metadata says {} {}", to_string(dense.dtype),
            inner.shape(dense), to_string(wanted.dtype), wanted.shape);
  }
  return box_of(inner, dense, verify);
}

class DcpReader {
 public:
  explicit DcpReader(const ReadContext& context) : context_(context), manifest_(context.manifest) {}

  void run() {
    dcp::Nesting nesting(manifest_.graph);
    for (const dcp::Value& value : read_metadata().values) {
      try {
        const dcp::Step flat = value.name;
        nesting.add(value.path.empty() ? std::span(&flat, 1) : value.path,
                    value.dtype ? add_tensor(value, *value.dtype) : add_other(value));
      } catch (const Error& error) {
        throw error.about((value.dtype ? "tensor " : "value ") + quote(value.name));
      }
    }
    manifest_.root = nesting.finish();
    manifest_.format = Format::dcp;
    manifest_.pickle.reset();
  }

 private:
  struct File {
    const Source* source = nullptr;
    std::map<std::uint64_t, std::uint64_t> taken;  // The ends of its ranges, by their starts.
    std::unique_ptr<Manifest> safetensors;
  };

  dcp::Metadata read_metadata() {
    dcp::Metadata metadata;
    const std::string name = context_.file_name();
    if (!name.starts_with("__") || !name.ends_with(".metadata")) {
      metadata.add(*context_.source);
      return metadata;
    }
    const auto of_rank = [](std::uint64_t rank) { return fmt::format("__{}.metadata", rank); };
    std::uint64_t rank = 0;
    for (; rank < limits::kShards; ++rank) {
      const std::shared_ptr<Source> file = context_.open_sibling(of_rank(rank));
      if (!file) break;
      naming_file(file->name(), [&] { metadata.add(*file); });
    }
    // Not every rank has a share of a sharded tensor, whose gap would show.
    if (rank == 0 || context_.open_sibling(of_rank(rank + 1)) ||
        context_.open_sibling(fmt::format("__{}_0.distcp", rank))) {
      corrupt("the file {} is missing", quote(of_rank(rank)));
    }
    return metadata;
  }

  File& file_of(const dcp::Place& place) {
    File& file = files_[path_inside_folder(place.file).value_or(place.file)];
    if (files_.size() > limits::kShards) {
      fail(ErrorKind::limit, "it is over the limit of {} files", limits::kShards);
    }
    if (file.source == nullptr) file.source = context_.keep_sibling(place.file);
    if (file.source == nullptr) {
      corrupt("the file {}, which holds a part of it, is missing", quote(place.file));
    }
    naming_file(file.source->name(),
                [&] { require_range(*file.source, place.offset, place.size_bytes, "its data"); });
    return file;
  }

  Extent claim(const dcp::Place& place) {
    File& file = file_of(place);
    const std::uint64_t end = place.offset + place.size_bytes;
    const auto next = file.taken.lower_bound(place.offset);
    if ((next != file.taken.end() && next->first < end) ||
        (next != file.taken.begin() && std::prev(next)->second > place.offset)) {
      corrupt("its data overlaps another value's in {}", quote(place.file));
    }
    file.taken.emplace(place.offset, end);
    return Extent::plain(*file.source, place.offset, place.size_bytes);
  }

  static const dcp::Place& place_of(const dcp::Value& value, const Dimensions& offsets) {
    const auto place = value.places.find(offsets);
    if (place == value.places.end()) corrupt("no file holds its chunk at {}", offsets);
    return place->second;
  }

  NodeId add_other(const dcp::Value& value) {
    const Extent range = claim(place_of(value, {}));
    return naming_file(range.source->name(),
                       [&] { return read_inner_zip(manifest_, range, context_.options); });
  }

  NodeId add_tensor(const dcp::Value& value, DType dtype) {
    if (is_quantized(dtype)) fail(ErrorKind::unsupported, "it is quantized");
    const Array array{value.name, dtype, value.shape};
    array.size_bytes();  // It throws for a shape that overflows.
    std::vector<Box> boxes;
    for (const dcp::Chunk& chunk : value.chunks) {
      if (std::ranges::count(chunk.sizes, 0) == 0) boxes.push_back({chunk.offsets, chunk.sizes});
    }
    check_tiling(value.shape, boxes);
    for (Box& box : boxes)
      locate(box, {value.name, dtype, box.sizes}, place_of(value, box.offsets));
    return add_array(manifest_, array,
                     manifest_.keep(assemble(manifest_.name, value.shape, element_bytes(dtype),
                                             std::move(boxes))));
  }

  // A rank opens the archives of only those chunks that it reads.
  void locate(Box& box, Array chunk, const dcp::Place& place) {
    if (place.size_bytes < chunk.size_bytes()) {
      corrupt("its chunk at {} needs {} bytes, but {} has {} for it", box.offsets,
              chunk.size_bytes(), quote(place.file), place.size_bytes);
    }
    if (place.size_bytes == chunk.size_bytes()) return locate_in_safetensors(box, chunk, place);
    const Extent range = claim(place);
    box.file = range.source;
    box.locate = [range, chunk = std::move(chunk), verify = context_.options.verify] {
      return naming_file(range.source->name(), [&] {
        Manifest inner;
        const NodeId node = read_inner_zip(inner, range, {.verify = verify});
        return checked_box(inner, node, chunk, verify);
      });
    };
  }

  // All the tensors of such a file have the same offset: that of a safetensors file at its end.
  void locate_in_safetensors(Box& box, const Array& chunk, const dcp::Place& place) {
    File& file = file_of(place);
    box.file = file.source;
    naming_file(file.source->name(), [&] {
      if (!file.safetensors) {
        const auto range = std::make_shared<RangeSource>(*file.source, place.offset,
                                                         file.source->size() - place.offset);
        manifest_.keep(range);
        file.safetensors = std::make_unique<Manifest>();
        read_safetensors({*file.safetensors, range, context_.options});
      }
      const Manifest& inner = *file.safetensors;
      if (!inner.index().tensors.contains(chunk.name)) corrupt("its chunk is missing");
      box.locate = [stored = checked_box(inner, inner.index().tensor(chunk.name).node, chunk,
                                         false)] { return stored; };
    });
  }

  const ReadContext& context_;
  Manifest& manifest_;
  std::map<std::string, File> files_;
};

}  // namespace

bool looks_like_dcp(std::string_view head) {
  return head.starts_with('\x80') && contains(head.substr(0, 64), "torch.distributed.checkpoint");
}

void read_dcp(const ReadContext& context) {
  if (!context.has_siblings() || context.is_shard) {
    fail(ErrorKind::unsupported,
         "this is the metadata of a distributed checkpoint; open its folder by its path");
  }
  DcpReader(context).run();
}

}  // namespace tensorlift
