#include "formats/dcp/nesting.h"

namespace tensorlift::dcp {

using pickle::Kind;
using pickle::NodeId;

Nesting::Nesting(pickle::Graph& graph) : graph_(graph) {
  branches_.push_back({graph_.add_value(Kind::dict)});
}

void Nesting::add(std::span<const Step> path, NodeId value) {
  const auto holder_of = [](const Step& step) {
    return std::holds_alternative<std::string>(step) ? Kind::dict : Kind::list;
  };
  Branch* branch = &branches_.front();
  for (std::size_t i = 0; i < path.size(); ++i) {
    const bool is_last = i + 1 == path.size();
    const bool fits = !branch->is_leaf && graph_.kind(branch->node) == holder_of(path[i]);
    const auto [child, is_new] = branch->children.try_emplace(path[i]);
    if (!fits || (is_last && !is_new)) corrupt("its place in the state dict is another value's");
    if (is_new) {
      const NodeId node = is_last ? value : graph_.add_value(holder_of(path[i + 1]));
      child->second = &branches_.emplace_back(Branch{node, is_last});
      branch->order.push_back(&child->first);
    }
    branch = child->second;
  }
}

NodeId Nesting::finish() {
  constexpr std::uint64_t kMostGaps = std::uint64_t{1} << 20;
  const NodeId none = graph_.add_value(Kind::none);
  std::uint64_t gaps = 0;
  for (const Branch& branch : branches_) {
    if (branch.children.empty()) continue;
    std::vector<NodeId> items;
    if (graph_.kind(branch.node) == Kind::dict) {
      for (const Step* key : branch.order) {
        items.push_back(graph_.add_text(Kind::string, std::get<std::string>(*key)));
        items.push_back(branch.children.at(*key)->node);
      }
      graph_.add_edit(Kind::set_items, branch.node, items);
      continue;
    }
    for (const auto& [step, child] : branch.children) {
      gaps += std::get<std::uint64_t>(step) - items.size();
      if (gaps > kMostGaps)
        fail(ErrorKind::limit, "its lists are over the limit of {} gaps", kMostGaps);
      items.resize(std::get<std::uint64_t>(step), none);
      items.push_back(child->node);
    }
    graph_.add_edit(Kind::append, branch.node, items);
  }
  return branches_.front().node;
}

}  // namespace tensorlift::dcp
