#include "formats/gguf/reader.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_set>

#include "base/limits.h"
#include "base/text.h"
#include "derived/decoded.h"
#include "formats/gguf/header.h"
#include "formats/gguf/types.h"
#include "formats/sharded/names.h"
#include "manifest/arrays.h"
#include "source/cursor.h"

namespace tensorlift {
namespace {

class GgufReader {
 public:
  explicit GgufReader(const ReadContext& context)
      : context_(context), manifest_(context.manifest) {}

  void run() {
    const gguf::Header given = gguf::read_header(*context_.source);
    const std::uint64_t count = given.count("split.count").value_or(1);
    if (count <= 1) {
      add_file(*context_.source, given);
    } else {
      add_split_files(given, count);
    }
    manifest_.has_metadata = true;
    manifest_.format = Format::gguf;
    manifest_.end_offset = context_.source->size();
    set_root_dict(manifest_, items_);
  }

 private:
  void add_split_files(const gguf::Header& given, std::uint64_t count) {
    const std::optional<std::string> whole = name_behind_shard(context_.file_name());
    if (!whole || !context_.has_siblings() || context_.is_shard) {
      fail(ErrorKind::unsupported,
           "this is one of {} split files; open it by its path, under a name that ends like "
           "-00001-of-{:05}.gguf",
           count, count);
    }
    if (count > limits::kShards)
      fail(ErrorKind::limit, "it is over the limit of {} shards", limits::kShards);
    const auto tensors = given.count("split.tensors.count");
    for (std::uint64_t number = 0; number < count; ++number) {
      const std::string name = shard_name(*whole, number + 1, count);
      const Source* file = context_.keep_sibling(name);
      if (file == nullptr) {
        corrupt("the split file {} is missing; download it into the same folder", quote(name));
      }
      naming_file(file->name(), [&] {
        if (!looks_like_gguf(read_range(*file, 0, 4, "the file"))) corrupt("it is not GGUF");
        const gguf::Header header = gguf::read_header(*file);
        if (header.count("split.no") != number || header.count("split.count") != count ||
            header.count("split.tensors.count") != tensors) {
          corrupt("it is not part {} of the same {} split files", number + 1, count);
        }
        add_file(*file, header);
      });
    }
    if (tensors && tensors != names_.size()) {
      corrupt("its split files hold {} tensors, where they promise {}", names_.size(), *tensors);
    }
  }

  void add_file(const Source& file, const gguf::Header& header) {
    for (const auto& [key, note] : header.notes) {
      if (manifest_.metadata.try_emplace(key, note.text).second && note.is_json) {
        manifest_.json_metadata.insert(key);
      }
    }
    std::vector<std::pair<Extent, const std::string*>> taken;
    for (const gguf::Listed& tensor : header.tensors) {
      try {
        if (!names_.insert(tensor.name).second) corrupt("it is listed twice");
        taken.emplace_back(add_tensor(file, tensor, header.big_endian), &tensor.name);
      } catch (const Error& error) {
        throw error.about("tensor " + quote(tensor.name));
      }
    }
    std::erase_if(taken, [](const auto& each) { return each.first.size_bytes == 0; });
    std::ranges::sort(taken, {}, [](const auto& each) { return each.first.file_offset; });
    for (std::size_t i = 1; i < taken.size(); ++i) {
      if (taken[i].first.file_offset < taken[i - 1].first.end_offset()) {
        corrupt("tensor {} overlaps {}", quote(*taken[i].second), quote(*taken[i - 1].second));
      }
    }
  }

  // Returns where its bytes lie.
  Extent add_tensor(const Source& file, const gguf::Listed& tensor, bool big_endian) {
    const gguf::Type& type = known_type(tensor.type);
    Array packed{tensor.name, type.plain.value_or(DType::uint8), tensor.shape};
    if (!type.plain) {
      const auto values = static_cast<std::int64_t>(type.block_values);
      if (packed.shape.empty() || packed.shape.back() % values != 0) {
        corrupt("its shape {} splits a block of {}", packed.shape, type.name);
      }
      packed.shape.back() = static_cast<std::int64_t>(checked_multiply(
          static_cast<std::uint64_t>(packed.shape.back() / values), type.block_bytes));
    }
    const std::uint64_t size_bytes = packed.size_bytes();
    // A file may end before the padding that would lead to an empty tensor.
    const Extent stored = Extent::plain(file, size_bytes == 0 ? 0 : tensor.offset, size_bytes);
    require_range(file, stored.file_offset, size_bytes, "its data");
    items_.push_back(manifest_.graph.add_text(pickle::Kind::string, tensor.name));
    const bool is_half = type.plain == DType::float16 || type.plain == DType::bfloat16;
    if (context_.options.packed || (type.plain && !is_half)) {
      if (type.plain) packed.shape = true_shape(tensor);
      items_.push_back(add_array(manifest_, packed, stored));
      manifest_.storages.back().big_endian = big_endian && type.plain;
    } else {
      const Codec codec = is_half ? widening(packed.dtype, big_endian) : codec_of(type, big_endian);
      items_.push_back(add_array(manifest_, {tensor.name, DType::float32, true_shape(tensor)},
                                 manifest_.keep(decode_blocks(stored, codec))));
    }
    manifest_.stored_types.resize(manifest_.storages.size());
    manifest_.stored_types.back() = type.name;
    return stored;
  }

  static const gguf::Type& known_type(std::uint32_t id) {
    const gguf::Type* type = gguf::find_type(id);
    if (type == nullptr) fail(ErrorKind::unsupported, "its type, number {}, is unknown", id);
    return *type;
  }

  // Only a read is refused, so that the file can be listed, and its other tensors loaded.
  static Codec codec_of(const gguf::Type& type, bool big_endian) {
    Codec codec{type.block_values, type.block_bytes, type.dequantise};
    if (type.dequantise != nullptr && !big_endian) return codec;
    codec.decode = [name = type.name, big_endian](std::span<std::byte>, std::byte*) {
      fail(ErrorKind::unsupported,
           "its type, {}{}, cannot be dequantised; packed=True, or --packed, gives its blocks",
           name, big_endian ? " in a big-endian file" : "");
    };
    return codec;
  }

  // ComfyUI reshapes a tensor whose rows are too short for a block, and notes what it was.
  std::vector<std::int64_t> true_shape(const gguf::Listed& tensor) const {
    const auto note = manifest_.metadata.find("comfy.gguf.orig_shape." + tensor.name);
    if (note == manifest_.metadata.end()) return tensor.shape;
    Array array{"", DType::uint8, {}};
    std::string_view sizes = note->second;
    bool is_sound = sizes.starts_with('[') && sizes.ends_with(']');
    for (sizes = is_sound ? sizes.substr(1, sizes.size() - 2) : ""; !sizes.empty();) {
      const auto size = parse_number<std::uint32_t>(take_until(sizes, ','));
      is_sound &= size.has_value();
      array.shape.push_back(size.value_or(0));
      check_rank(array.shape.size());
    }
    if (!is_sound || array.size_bytes() != Array{"", DType::uint8, tensor.shape}.size_bytes()) {
      corrupt("its original shape {} does not fit {}", quote(note->second), tensor.shape);
    }
    return array.shape;
  }

  const ReadContext& context_;
  Manifest& manifest_;
  std::unordered_set<std::string> names_;
  std::vector<NodeId> items_;
};

}  // namespace

bool looks_like_gguf(std::string_view head) {
  return head.starts_with("GGUF");
}

void read_gguf(const ReadContext& context) {
  GgufReader(context).run();
}

}  // namespace tensorlift
