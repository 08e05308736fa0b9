#include "placement/selection.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "manifest/index.h"

namespace tensorlift {
namespace {

using pickle::Kind;

void sort_unique(std::vector<std::uint32_t>& values) {
  if (!std::ranges::is_sorted(values)) std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

// Fills in everything that `roots` lead to, without passing through a dropped operand.
void trace(const Manifest& manifest, std::span<const NodeId> roots, Selection& selection) {
  const pickle::Graph& graph = manifest.graph;
  std::vector<bool> reached(graph.size());
  std::vector<NodeId>& nodes = selection.nodes;
  const auto reach = [&](NodeId node) {
    if (node == kNone || reached[node]) return;
    reached[node] = true;
    nodes.push_back(node);
  };
  for (const NodeId root : roots) reach(root);
  for (std::size_t done = 0; done < nodes.size();) {
    const NodeId node = nodes[done++];
    const Kind kind = graph.kind(node);
    reach(graph.next_edit(node));
    if (kind >= Kind::call && !is_edit(kind)) {
      if (const std::uint32_t dense = manifest.dense_at(node); dense != kNone) {
        selection.tensors.push_back(dense);
        if (manifest.tensors[dense].is_leaf) {
          selection.references.push_back(manifest.tensors[dense].reference);
          continue;
        }
      }
    }
    if (kind == Kind::persistent) {
      const std::uint32_t reference = manifest.reference_at(node);
      if (reference != kNone) selection.references.push_back(reference);
      reach(manifest.resolve_alias(node));
      continue;
    }
    if (kind == Kind::global) continue;
    const auto operands = graph.operands(node);
    for (std::uint32_t i = 0; i < operands.size(); ++i) {
      if (!selection.dropped_operands.contains(graph.first_operand_id(node) + i)) {
        reach(operands[i]);
      } else if (kind == Kind::set_items) {
        ++i;  // The value goes with its key.
      }
    }
  }
  if (nodes.size() < graph.size() / 16) {
    std::ranges::sort(nodes);
  } else {
    auto next = nodes.begin();
    for (NodeId node = 0; node < graph.size(); ++node) {
      if (reached[node]) *next++ = node;
    }
  }
  sort_unique(selection.tensors);
  sort_unique(selection.references);
}

[[noreturn]] void unknown_keys(const Index& index, const std::vector<std::string>& unknown) {
  std::vector<std::string> top;
  for (const Entry& entry : index.entries) {
    if (entry.parent == 0) top.push_back(entry.name);
  }
  fail(ErrorKind::invalid_argument, "nothing is named {}; its keys are {}", quote_list(unknown),
       quote_list(top));
}

}  // namespace

std::size_t Selection::position_of(std::uint32_t reference) const {
  if (reference < references.size() && references[reference] == reference) return reference;
  return static_cast<std::size_t>(std::ranges::lower_bound(references, reference) -
                                  references.begin());
}

Selection select_all(const Manifest& manifest) {
  std::vector<NodeId> roots = manifest.graph.discarded();
  roots.insert(roots.end(), {manifest.root, manifest.constants});
  Selection selection;
  trace(manifest, roots, selection);
  // An unpickler asks for every reference, whether or not the result keeps it.
  selection.references.resize(manifest.references.size());
  std::iota(selection.references.begin(), selection.references.end(), 0);
  return selection;
}

std::vector<bool> match_keys(const Manifest& manifest, const std::vector<std::string>& keys) {
  const Index& index = manifest.index();
  std::map<std::string_view, bool> used;
  for (const std::string& key : keys) used[key] = false;
  std::vector<bool> matched;
  for (const Entry& entry : index.entries) {
    bool match = entry.parent != kNone && matched[entry.parent];
    any_prefix(entry.name, [&](std::string_view prefix) {
      if (const auto key = used.find(prefix); key != used.end()) match = key->second = true;
      return false;
    });
    matched.push_back(match);
  }
  std::vector<std::string> unknown;
  for (const auto& [key, found] : used) {
    if (!found) unknown.emplace_back(key);
  }
  if (!unknown.empty()) unknown_keys(index, unknown);
  return matched;
}

Selection select_keys(const Manifest& manifest, const std::vector<std::string>& keys) {
  const auto& entries = manifest.index().entries;
  std::vector<bool> kept = match_keys(manifest, keys);
  for (std::size_t i = entries.size(); i-- > 1;) {
    if (kept[i] && entries[i].parent != kNone) kept[entries[i].parent] = true;
  }
  // One dict can lie on several paths. An item goes only if it is unwanted on all of them.
  Selection selection;
  std::vector<NodeId> wanted_whole;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (!kept[i] && entries[i].operand_id != kNone)
      selection.dropped_operands.insert(entries[i].operand_id);
    if (kept[i] && !entries[i].is_prunable) wanted_whole.push_back(entries[i].node);
  }
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (kept[i]) selection.dropped_operands.erase(entries[i].operand_id);
  }
  for (const NodeId node : select_values(manifest, wanted_whole).nodes) {
    if (!is_edit(manifest.graph.kind(node))) continue;
    for (std::uint32_t i = 0; i < manifest.graph.operands(node).size(); ++i) {
      selection.dropped_operands.erase(manifest.graph.first_operand_id(node) + i);
    }
  }
  trace(manifest, std::span(&manifest.root, 1), selection);
  return selection;
}

Selection select_values(const Manifest& manifest, std::span<const NodeId> values,
                        std::unordered_set<std::uint32_t> dropped_operands) {
  Selection selection;
  selection.dropped_operands = std::move(dropped_operands);
  trace(manifest, values, selection);
  return selection;
}

Selection select_tensors(const Manifest& manifest, std::vector<std::uint32_t> tensors) {
  Selection selection;
  selection.tensors = std::move(tensors);
  sort_unique(selection.tensors);
  for (const std::uint32_t tensor : selection.tensors) {
    const std::uint32_t reference = manifest.tensors[tensor].reference;
    if (reference != kNone) selection.references.push_back(reference);
  }
  sort_unique(selection.references);
  return selection;
}

}  // namespace tensorlift
