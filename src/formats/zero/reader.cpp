#include "formats/zero/reader.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/dtype_traits.h"
#include "base/limits.h"
#include "base/text.h"
#include "derived/decoded.h"
#include "formats/torch_pickle.h"
#include "formats/zero/flat.h"
#include "manifest/arrays.h"

namespace tensorlift {
namespace {

using zero::Flat;
using zero::RankFile;

constexpr std::string_view kRankMark = "zero_pp_rank_";

class ZeroReader {
 public:
  explicit ZeroReader(const ReadContext& context)
      : context_(context),
        manifest_(context.manifest),
        prefix_(context.file_name().substr(0, context.file_name().find(kRankMark))) {}

  void run() {
    refuse_model_parallel();
    read_shares();
    RankFile model(context_,
                   stage_ == 3 ? share_name("", 0, "model") : "mp_rank_00_model_states.pt");
    naming_file(model.source.name(), [&] {
      refuse_experts(model);
      add_buffers(model);
      add_frozen(model);
      stage_ == 3 ? add_interleaved(model) : add_joined(model);
      add_ties(model);
    });
    manifest_.format = Format::zero;
    set_root_dict(manifest_, items_);
  }

 private:
  static std::string share_name(std::string_view prefix, std::uint64_t rank, std::string_view kind,
                                int part = 0) {
    return fmt::format("{}{}{}_mp_rank_0{}_{}_states.pt", prefix, kRankMark, rank, part, kind);
  }

  void refuse_model_parallel() const {
    if (context_.open_sibling(share_name(prefix_, 0, "optim", 1))) {
      fail(ErrorKind::unsupported,
           "this ZeRO checkpoint is also tensor- or pipeline-parallel, and does not say how its "
           "parts join; zero_to_fp32.py refuses it too");
    }
  }

  static void refuse_experts(RankFile& model) {
    for (const char* key : {"ds_autoep_layers", "autoep_layers"}) {
      for (const auto& layer : model.fields.items(model.fields.find(model.manifest.root, key))) {
        const NodeId format = model.fields.find(layer.value, "checkpoint_format");
        if (format != kNone && model.manifest.graph.as_string(format) == "zero3_partitioned") {
          fail(ErrorKind::unsupported,
               "its experts are partitioned by AutoEP; join them with ds_to_universal.py");
        }
      }
    }
  }

  void read_shares() {
    for (std::uint64_t rank = 0; rank < ranks_; ++rank) {
      RankFile file(context_, share_name(prefix_, rank, "optim"));
      naming_file(file.source.name(), [&] { read_share(file, rank); });
    }
    if (const std::string name = share_name(prefix_, ranks_, "optim");
        context_.open_sibling(name)) {
      corrupt("it was saved by {} ranks, so {} is left from another checkpoint", ranks_,
              quote(name));
    }
  }

  void read_share(RankFile& file, std::uint64_t rank) {
    Fields& fields = file.fields;
    const NodeId state = fields.get(file.manifest.root, "optimizer_state_dict");
    const std::uint64_t stage = stage_in(file, fields.get(state, "zero_stage"));
    const std::uint64_t ranks = ranks_in(file, fields.get(state, "partition_count"));
    const auto groups = fields.items(
        fields.get(state, stage == 3 ? "fp32_flat_groups" : "single_partition_of_fp32_groups"));
    if (rank == 0) {
      stage_ = stage;
      ranks_ = ranks;
      flats_.resize(stage == 3 ? ranks : groups.size());
      for (const auto& group : fields.items(fields.find(state, "param_alignment_paddings"))) {
        auto& paddings = paddings_.emplace_back();
        for (const auto& item : fields.items(group.value)) {
          paddings.push_back(count_at(file.manifest.graph, item.value, "a padding"));
        }
      }
    }
    if (stage != stage_ || ranks != ranks_ || (stage != 3 && groups.size() != flats_.size())) {
      corrupt("it is not of the same checkpoint as rank 0's file");
    }
    for (std::size_t i = 0; i < groups.size(); ++i) {
      flats_[stage == 3 ? rank : i].append(file, groups[i].value);
    }
  }

  // A number, or a member of an enumeration of them.
  static std::uint64_t stage_in(RankFile& file, NodeId node) {
    const pickle::Graph& graph = file.manifest.graph;
    if (graph.callee(node) && graph.arguments(node).size() == 1) node = graph.arguments(node)[0];
    const std::uint64_t stage = count_at(graph, node, "the ZeRO stage");
    if (stage > 3) fail(ErrorKind::unsupported, "ZeRO's stage {} is unknown", stage);
    return stage;
  }

  // A number, or one for each group.
  static std::uint64_t ranks_in(RankFile& file, NodeId node) {
    const pickle::Graph& graph = file.manifest.graph;
    std::uint64_t ranks = graph.as_integer(node) ? count_at(graph, node, "the count of ranks") : 0;
    for (const auto& item : file.fields.items(node)) {
      ranks = std::max(ranks, count_at(graph, item.value, "the count of ranks"));
    }
    if (ranks == 0) corrupt("it was saved by no ranks");
    if (ranks > limits::kChunks)
      fail(ErrorKind::limit, "it is over the limit of {} ranks", limits::kChunks);
    return ranks;
  }

  // Calls `add(name, value)` for each item of a dict, and names the tensor in any error.
  template <class Add>
  static void for_each(RankFile& file, NodeId dict, const Add& add) {
    for (const pickle::Item& item : file.fields.items(dict)) {
      const std::string name = file.fields.text(item.key);
      try {
        add(name, item.value);
      } catch (const Error& error) {
        throw error.about("tensor " + quote(name));
      }
    }
  }

  static std::uint64_t count_of(const Dimensions& shape) {
    return Array{"", DType::uint8, shape}.size_bytes();
  }

  void set(const std::string& name, NodeId node) {
    const auto [place, is_new] = places_.try_emplace(name, items_.size() + 1);
    if (is_new)
      items_.insert(items_.end(), {manifest_.graph.add_text(pickle::Kind::string, name), node});
    items_[place->second] = node;
  }

  Extent assembled(const Dimensions& shape, DType dtype, std::vector<Box> boxes) {
    boxes_ += boxes.size();
    if (boxes_ > limits::kRecords)
      fail(ErrorKind::limit, "it is over the limit of {} chunks", limits::kRecords);
    return manifest_.keep(assemble(manifest_.name, shape, element_bytes(dtype), std::move(boxes)));
  }

  void add_flat(const Array& array, std::vector<Box> boxes) {
    const Dimensions flat{static_cast<std::int64_t>(count_of(array.shape))};
    set(array.name, add_array(manifest_, array, assembled(flat, array.dtype, std::move(boxes))));
  }

  void add_whole(RankFile& file, const std::string& name, NodeId node, bool widens) {
    const Dense& dense = stored_tensor(file.manifest, node);
    const auto shape = file.manifest.shape(dense);
    Array array{name, dense.dtype, {shape.begin(), shape.end()}};
    StoredBox stored = file.box(dense);
    stored.record->want(array.size_bytes());
    const Box box{Dimensions(shape.size()), array.shape, &file.source, [stored] { return stored; }};
    Extent extent = assembled(array.shape, array.dtype, {box});
    if (widens && is_cast_source(array.dtype) && array.dtype != DType::float32) {
      extent = manifest_.keep(
          decode_blocks(extent, widening(std::exchange(array.dtype, DType::float32), false)));
    }
    set(name, add_array(manifest_, array, extent));
  }

  void add_buffers(RankFile& model) {
    std::set<std::string> names;
    for (const auto& item :
         model.fields.items(model.fields.get(model.manifest.root, "buffer_names"))) {
      names.insert(model.fields.text(item.value));
    }
    for_each(model, model.fields.find(model.manifest.root, "module"), [&](auto& name, NodeId node) {
      if (names.contains(name)) add_whole(model, name, node, true);
    });
  }

  // These are in the models' files, in the dtype of the training.
  void add_frozen(RankFile& model) {
    const auto fragments_of = [](RankFile& file) {
      return file.fields.get(file.manifest.root, "frozen_param_fragments");
    };
    const NodeId shapes = model.fields.find(model.manifest.root, "frozen_param_shapes");
    if (model.fields.items(shapes).empty()) return;
    std::unordered_map<std::string, NodeId> wholes;
    std::unordered_map<std::string, Flat> parts;
    if (stage_ != 3) {
      for_each(model, fragments_of(model), [&](auto& name, NodeId node) { wholes[name] = node; });
    }
    for (std::uint64_t rank = 0; stage_ == 3 && rank < ranks_; ++rank) {
      RankFile file(context_, share_name("", rank, "model"));
      naming_file(file.source.name(), [&] {
        for_each(file, fragments_of(file),
                 [&](auto& name, NodeId node) { parts[name].append(file, node); });
      });
    }
    for_each(model, shapes, [&](auto& name, NodeId node) {
      if (wholes.contains(name)) return add_whole(model, name, wholes[name], false);
      const Array array{name, parts[name].dtype(), model.fields.dimensions(node)};
      std::vector<Box> boxes;
      parts[name].take(0, count_of(array.shape), boxes);
      add_flat(array, std::move(boxes));
    });
  }

  static std::vector<pickle::Item> groups_of(RankFile& model) {
    const NodeId shapes = model.fields.get(model.manifest.root, "param_shapes");
    if (model.manifest.graph.kind(shapes) != pickle::Kind::list) {
      fail(ErrorKind::unsupported, "it is too old to list its weights by group");
    }
    return model.fields.items(shapes);
  }

  // Stages 1 and 2: the ranks' shares of a group, joined, hold its weights one after another.
  void add_joined(RankFile& model) {
    const std::vector<pickle::Item> groups = groups_of(model);
    if (groups.size() != flats_.size()) {
      corrupt("it has {} groups of weights, and the ranks have {}", groups.size(), flats_.size());
    }
    for (std::size_t group = 0; group < groups.size(); ++group) {
      const Flat& flat = flats_[group];
      std::uint64_t offset = 0;
      std::size_t number = 0;
      for_each(model, groups[group].value, [&](auto& name, NodeId node) {
        const Array array{name, flat.dtype(), model.fields.dimensions(node)};
        std::vector<Box> boxes;
        flat.take(offset, count_of(array.shape), boxes);
        offset = checked_add(offset + count_of(array.shape), padding(group, number++));
        add_flat(array, std::move(boxes));
      });
      if (round_up(offset, 2 * ranks_) != round_up(flat.size(), 2 * ranks_)) {
        corrupt("the weights of group {} take {} elements, but the ranks hold {}", group, offset,
                flat.size());
      }
    }
  }

  std::uint64_t padding(std::size_t group, std::size_t number) const {
    if (paddings_.empty()) return 0;
    if (group >= paddings_.size() || number >= paddings_[group].size())
      corrupt("its padding is missing");
    return paddings_[group][number];
  }

  // Stage 3: each rank holds an equal share of every weight, of which the last are padded.
  void add_interleaved(RankFile& model) {
    std::uint64_t offset = 0;
    for (const pickle::Item& group : groups_of(model)) {
      for_each(model, group.value, [&](auto& name, NodeId node) {
        const Array array{name, flats_[0].dtype(), model.fields.dimensions(node)};
        const std::uint64_t count = count_of(array.shape);
        const std::uint64_t share = round_up(count, ranks_) / ranks_;
        std::vector<Box> boxes;
        for (std::uint64_t rank = 0; rank * share < count; ++rank) {
          if (flats_[rank].dtype() != array.dtype) corrupt("its shares differ in dtype");
          flats_[rank].take(offset, std::min(share, count - (rank * share)), boxes);
        }
        offset += share;
        add_flat(array, std::move(boxes));
      });
    }
    for (std::uint64_t rank = 0; rank < ranks_; ++rank) {
      if (flats_[rank].size() == offset) continue;
      corrupt("its weights take {} elements on each rank, but {} has {}", offset,
              quote(share_name(prefix_, rank, "optim")), flats_[rank].size());
    }
  }

  void add_ties(RankFile& model) {
    for_each(model, model.fields.find(model.manifest.root, "shared_params"),
             [&](auto& name, NodeId node) {
               const auto other = places_.find(model.fields.text(node));
               if (other != places_.end()) set(name, items_[other->second]);
             });
  }

  const ReadContext& context_;
  Manifest& manifest_;
  std::string prefix_;  // Of the optimizer's files, such as "bf16_".
  std::uint64_t stage_ = 0;
  std::uint64_t ranks_ = 1;
  std::uint64_t boxes_ = 0;
  std::vector<Flat> flats_;  // For each group or, in stage 3, for each rank.
  std::vector<std::vector<std::uint64_t>> paddings_;  // After each weight of each group.
  std::vector<NodeId> items_;
  std::unordered_map<std::string, std::size_t> places_;  // Of the values in `items_`.
};

}  // namespace

bool is_zero_share(std::string_view name) {
  return contains(name, kRankMark) && name.ends_with("_optim_states.pt");
}

void read_zero(const ReadContext& context) {
  ZeroReader(context).run();
}

}  // namespace tensorlift
