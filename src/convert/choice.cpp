#include "convert/choice.h"

#include <algorithm>

#include "api/load.h"
#include "manifest/rebuild.h"

namespace tensorlift {
namespace {

// Whether the entry is a dict, list or tuple that only leads to other entries.
bool only_groups(const Manifest& manifest, const Entry& entry) {
  using pickle::Kind;
  const pickle::Graph& graph = manifest.graph;
  const Kind kind = graph.kind(entry.node);
  if (!entry.is_prunable && kind != Kind::dict && kind != Kind::list && kind != Kind::tuple)
    return false;
  const std::vector<pickle::Item> items = graph.items(entry.node);
  if (items.empty()) return entry.parent == kNone;
  // Only a prunable dict has entries for its numbers and strings.
  return entry.is_prunable || std::ranges::none_of(items, [&](const pickle::Item& item) {
           return is_scalar(graph, item.value);
         });
}

}  // namespace

Choice::Choice(const Manifest& manifest, const ConvertOptions& options)
    : manifest_(manifest),
      options_(options),
      entries_(manifest.index().entries),
      matched_(match_keys(manifest, {options.key})),
      dropped_(match_keys(manifest, options.drop)) {
  if (dropped_.at(0)) fail(ErrorKind::invalid_argument, "the empty name would drop everything");
}

std::string Choice::new_name(const Entry& entry) const {
  const bool strips = !options_.key.empty() && entry.name.starts_with(options_.key + ".");
  return entry.name.substr(strips ? options_.key.size() + 1 : 0);
}

std::vector<Output> Choice::tensors(bool are_plain) const {
  std::vector<Output> outputs;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    if (!matched_[i] || dropped_[i] || !entry.is_tensor) continue;
    if (are_plain && (entry.dense == kNone || !manifest_.tensors[entry.dense].is_plain())) {
      fail(ErrorKind::unsupported,
           "tensor {}: safetensors and shards hold only plain dense tensors with data; choose "
           "others by key",
           quote(entry.name));
    }
    if (entry.dense == kNone) continue;
    TensorInfo info = describe_tensor(manifest_, entry);
    const bool casts = options_.dtype && !manifest_.keeps_dtype(entry.dense);
    Array array{new_name(entry), casts ? *options_.dtype : info.dtype, info.shape};
    outputs.push_back({std::move(array), entry.dense, std::move(info), entry.node});
  }
  return outputs;
}

std::unordered_set<std::uint32_t> Choice::dropped_operands() const {
  std::unordered_set<std::uint32_t> operands;
  for (std::size_t i = 1; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    if (!matched_[i] || !dropped_[i] || entry.parent == kNone || dropped_[entry.parent]) continue;
    if (entry.operand_id == kNone) {
      fail(ErrorKind::invalid_argument,
           "{} is part of a list or an object, so it cannot be dropped", quote(entry.name));
    }
    operands.insert(entry.operand_id);
  }
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (matched_[i] && !dropped_[i] && operands.contains(entries_[i].operand_id)) {
      fail(ErrorKind::invalid_argument, "{} is in the same dict as a dropped name; drop it too",
           quote(entries_[i].name));
    }
  }
  return operands;
}

std::pair<PickleRoot, Selection> Choice::whole() const {
  const bool is_script = manifest_.format == Format::torchscript;  // Its objects need its code.
  std::vector<const Entry*> tops;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    const bool is_top = is_script ? entry.is_tensor && !entry.is_part
                                  : entry.parent == kNone || !matched_[entry.parent];
    if (matched_[i] && !dropped_[i] && is_top) tops.push_back(&entry);
  }
  PickleRoot root;
  std::vector<NodeId> nodes;
  for (const Entry* entry : tops) {
    root.items.emplace_back(new_name(*entry), entry->node);
    nodes.push_back(entry->node);
  }
  if (tops.size() == 1 && tops[0]->name == options_.key &&
      (options_.key.empty() || !tops[0]->is_tensor)) {
    root = {tops[0]->node};
  }
  return {std::move(root),
          select_values(manifest_, nodes,
                        is_script ? std::unordered_set<std::uint32_t>() : dropped_operands())};
}

std::vector<std::string> Choice::lost_by_flattening(bool counts_others) const {
  std::vector<bool> ignored(entries_.size());
  std::vector<std::string> lost;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    // state_dict() notes its modules' versions in this attribute, which no safetensors file has.
    const bool is_versions = entry.operand_id == kNone &&
                             (entry.name == "_metadata" || entry.name.ends_with("._metadata"));
    ignored[i] = dropped_[i] || is_versions || (entry.parent != kNone && ignored[entry.parent]);
    if (ignored[i] || !(matched_[i] || counts_others)) continue;
    const auto tensor = tensor_at(manifest_, entry.node);
    if (tensor ? matched_[i] && tensor->state == kNone : only_groups(manifest_, entry)) continue;
    lost.push_back(entry.name);
    ignored[i] = true;
  }
  return lost;
}

}  // namespace tensorlift
