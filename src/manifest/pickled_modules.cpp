#include "manifest/pickled_modules.h"

#include <optional>
#include <unordered_map>
#include <unordered_set>

namespace tensorlift {
namespace {

using MemberNames = std::unordered_set<std::string_view>;

// The names of the parameters, persistent buffers and submodules, if the node is a module.
std::optional<MemberNames> state_members(const pickle::Graph& graph, NodeId node) {
  const NodeId state = graph.state(node);
  if (state == kNone) return std::nullopt;
  std::unordered_map<std::string_view, NodeId> attributes;
  for (const pickle::Item& item : graph.items(state)) {
    if (item.key == kNone) continue;
    if (const auto name = graph.as_string(item.key)) attributes[*name] = item.value;
  }
  if (!attributes.contains("_parameters") || !attributes.contains("_modules")) return std::nullopt;

  const auto names_in = [&](std::string_view attribute) {
    std::vector<std::string_view> names;
    if (!attributes.contains(attribute)) return names;
    NodeId table = attributes[attribute];
    // Before protocol 4, a set is a call of `set` on a list.
    const auto callee = graph.callee(table);
    if (callee && callee->name == "set" && !graph.arguments(table).empty()) {
      table = graph.arguments(table)[0];
    }
    for (const pickle::Item& item : graph.items(table)) {
      names.push_back(graph.as_string(item.key == kNone ? item.value : item.key).value_or(""));
    }
    return names;
  };
  MemberNames members;
  for (const char* table : {"_parameters", "_buffers", "_modules"}) {
    for (const std::string_view name : names_in(table)) members.insert(name);
  }
  for (const std::string_view name : names_in("_non_persistent_buffers_set")) members.erase(name);
  return members;
}

}  // namespace

std::vector<bool> outside_state_dicts(const Manifest& manifest) {
  const auto& entries = manifest.index().entries;
  std::vector<bool> outside(entries.size());
  std::unordered_map<NodeId, std::optional<MemberNames>> modules;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const std::uint32_t parent = entries[i].parent;
    if (parent == kNone) continue;
    const Entry& owner = entries[parent];
    const auto [found, is_new] = modules.try_emplace(owner.node);
    if (is_new) found->second = state_members(manifest.graph, owner.node);
    const std::optional<MemberNames>& members = found->second;
    const std::size_t start =
        std::min(parent == 0 ? 0 : owner.name.size() + 1, entries[i].name.size());
    outside[i] = outside[parent] || owner.is_tensor ||
                 (members && !members->contains(std::string_view(entries[i].name).substr(start)));
  }
  return outside;
}

}  // namespace tensorlift
