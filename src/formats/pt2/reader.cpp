#include "formats/pt2/reader.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/limits.h"
#include "base/text.h"
#include "formats/inner.h"
#include "formats/json.h"
#include "manifest/arrays.h"

namespace tensorlift {
namespace {

constexpr std::string_view kConfigSuffix = "_weights_config.json";

// With its slash. Before torch 2.8 there was none.
std::string pt2_root(const ZipArchive& archive) {
  const std::string_view first = archive.members().empty() ? "" : archive.members()[0].key;
  return std::string(first.substr(0, first.find('/') + 1));
}

// The numbers of torch.export's schema.
DType exported_dtype(std::uint64_t number) {
  using enum DType;
  static const std::map<std::uint64_t, DType> kByNumber = {{1, uint8},
                                                           {2, int8},
                                                           {3, int16},
                                                           {4, int32},
                                                           {5, int64},
                                                           {6, float16},
                                                           {7, float32},
                                                           {8, float64},
                                                           {9, complex32},
                                                           {10, complex64},
                                                           {11, complex128},
                                                           {12, boolean},
                                                           {13, bfloat16},
                                                           {28, uint16},
                                                           {29, float8_e4m3fn},
                                                           {30, float8_e5m2},
                                                           {31, float8_e4m3fnuz},
                                                           {32, float8_e5m2fnuz},
                                                           {33, float8_e8m0fnu},
                                                           {34, uint32},
                                                           {35, uint64}};
  const auto found = kByNumber.find(number);
  if (found == kByNumber.end())
    fail(ErrorKind::unsupported, "its dtype, number {}, is unknown", number);
  return found->second;
}

struct ExportedWeight {
  std::string name;
  std::string record{};
  std::uint64_t dtype = 0;
  std::uint64_t offset = 0;
  std::vector<std::int64_t> shape{};
  std::vector<std::int64_t> strides{};
  std::string device = "cpu";
  std::string device_index{};
  bool is_pickled = false;
};

void note_tensor_meta(ExportedWeight& weight, const JsonEvent& event) {
  const std::string_view field = event.path[3];
  const bool is_count = event.type == JsonEvent::Type::count && event.count <= kMaxSize;
  if (field == "dtype") {
    weight.dtype = event.count;
  } else if (field == "device" && event.path.size() == 5) {
    if (event.path[4] == "type") weight.device = event.text.substr(0, limits::kKeyBytes);
    if (is_count) weight.device_index = fmt::format(":{}", event.count);
  } else if (field == "storage_offset" && event.path.size() == 5) {
    if (!is_count) corrupt("tensor {}: its offset is not a number", quote(weight.name));
    weight.offset = event.count;
  } else if ((field == "sizes" || field == "strides") && event.path.size() == 6) {
    if (!is_count) corrupt("tensor {}: its {} are not numbers", quote(weight.name), field);
    auto& sizes = field == "sizes" ? weight.shape : weight.strides;
    sizes.push_back(static_cast<std::int64_t>(event.count));
    check_rank(sizes.size());
  }
}

class Pt2Reader {
 public:
  Pt2Reader(const ReadContext& context, const ZipArchive& archive)
      : context_(context),
        manifest_(context.manifest),
        archive_(archive),
        folder_(pt2_root(archive) + "data/weights/") {}

  void run() {
    std::vector<NodeId> programs;
    for (const ZipMember& member : archive_.members()) {
      const std::string_view key = member.key;
      const bool is_inside = key.starts_with(folder_);
      std::string_view name = member.name.substr(is_inside ? folder_.size() : 0);
      NodeId weights = kNone;
      if (is_inside && key.ends_with(kConfigSuffix)) {
        name.remove_suffix(kConfigSuffix.size());
        weights = read_listed(member);
      } else if ((is_inside && key.ends_with(".pt")) || key.starts_with("serialized_state_dict.")) {
        name = name.substr(0, name.rfind('.'));
        weights = read_pickled(member);
      }
      if (weights == kNone) continue;
      programs.insert(programs.end(),
                      {manifest_.graph.add_text(pickle::Kind::string, name), weights});
    }
    if (programs.empty()) {
      fail(ErrorKind::unsupported,
           "this .pt2 archive lists no weights; AOTInductor compiles them into its library");
    }
    set_root_dict(manifest_, programs);
    if (programs.size() == 2) manifest_.root = programs[1];
    manifest_.format = Format::pt2;
    manifest_.end_offset = archive_.source().size();
  }

 private:
  NodeId read_pickled(const ZipMember& member) {
    NodeId& node = pickled_.try_emplace(&member, kNone).first->second;
    if (node == kNone) node = read_inner_zip(manifest_, archive_.locate(member), context_.options);
    return node;
  }

  std::vector<ExportedWeight> read_config(const ZipMember& member) const {
    const std::uint64_t most =
        std::min(limits::kJsonBytes, limits::kInflateRatio * member.stored_bytes);
    if (member.size_bytes > most) {
      fail(ErrorKind::limit, "record {} is over the limit of {} bytes", quote(member.name), most);
    }
    const std::string text = read_extent(archive_.locate(member), context_.options.verify);
    std::vector<ExportedWeight> weights;
    walk_json(*open_memory(bytes_of(text)), 0, text.size(), "the list of weights",
              [&](const JsonEvent& event) {
                const std::size_t depth = event.path.size();
                if (depth < 2 || event.path[0] != "config") return;
                if (depth == 2) weights.push_back({event.path[1]});
                if (depth == 3 && event.path[2] == "path_name") weights.back().record = event.text;
                if (depth == 3 && event.path[2] == "use_pickle")
                  weights.back().is_pickled = event.count != 0;
                if (depth > 3 && event.path[2] == "tensor_meta")
                  note_tensor_meta(weights.back(), event);
              });
    return weights;
  }

  NodeId read_listed(const ZipMember& config) {
    std::vector<NodeId> items;
    for (const ExportedWeight& weight : read_config(config)) {
      try {
        const ZipMember* member = archive_.find(folder_ + lowercase(weight.record));
        if (member == nullptr) corrupt("its record {} is missing", quote(weight.record));
        items.push_back(manifest_.graph.add_text(pickle::Kind::string, weight.name));
        items.push_back(weight.is_pickled ? read_pickled(*member) : add_raw(weight, *member));
      } catch (const Error& error) {
        throw error.about("tensor " + quote(weight.name));
      }
    }
    set_root_dict(manifest_, items);
    return manifest_.root;
  }

  NodeId add_raw(const ExportedWeight& weight, const ZipMember& member) {
    if (weight.device == "meta") fail(ErrorKind::unsupported, "it was exported without its data");
    const DType dtype = exported_dtype(weight.dtype);
    const auto [storage, is_new] = storages_.try_emplace(&member, kNone);
    if (is_new) {
      storage->second = manifest_.add_storage(weight.record, weight.device + weight.device_index,
                                              archive_.locate(member));
      manifest_.storages.back().big_endian = big_endian_;
    }
    const NodeId node = manifest_.graph.add_node(pickle::Kind::external, {});
    const std::uint32_t reference = manifest_.add_reference({.node = node,
                                                             .storage = storage->second,
                                                             .dtype = dtype,
                                                             .size_bytes = member.size_bytes});
    manifest_.add_dense({.node = node,
                         .reference = reference,
                         .dtype = dtype,
                         .offset = weight.offset,
                         .is_leaf = true},
                        weight.shape, weight.strides);
    return node;
  }

  bool is_big_endian() const {
    const ZipMember* order = archive_.find(pt2_root(archive_) + "byteorder");
    return order != nullptr && order->size_bytes == std::string_view("big").size();
  }

  const ReadContext& context_;
  Manifest& manifest_;
  const ZipArchive& archive_;
  std::string folder_;
  bool big_endian_ = is_big_endian();
  std::map<const ZipMember*, std::uint32_t> storages_;
  std::map<const ZipMember*, NodeId> pickled_;
};

}  // namespace

bool is_pt2(const ZipArchive& archive) {
  return archive.find(pt2_root(archive) + "archive_format") != nullptr ||
         archive.find("serialized_exported_program.json") != nullptr;
}

void read_pt2(const ReadContext& context, const ZipArchive& archive) {
  Pt2Reader(context, archive).run();
}

}  // namespace tensorlift
