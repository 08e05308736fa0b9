#include "pickle/graph.h"

#include <algorithm>
#include <set>

#include "base/limits.h"

namespace tensorlift::pickle {

void refuse_value_count() {
  fail(ErrorKind::limit, "the checkpoint is over the limit of {} values", limits::kPickleValues);
}

NodeId Graph::push(Kind kind, std::size_t count, std::int64_t value) {
  check_graph_size(nodes_.size(), operands_.size());
  nodes_.push_back({static_cast<std::uint32_t>(kind) % (1U << kKindBits), 0,
                    static_cast<std::uint32_t>(count), value});
  return size() - 1;
}

NodeId Graph::add_value(Kind kind, std::int64_t value) {
  return push(kind, 0, value);
}

NodeId Graph::add_text(Kind kind, std::string_view text) {
  const auto begin = static_cast<std::int64_t>(text_.size());
  text_ += text;
  return push(kind, text.size(), begin);
}

NodeId Graph::add_node(Kind kind, std::span<const NodeId> operands) {
  const auto begin = static_cast<std::int64_t>(operands_.size());
  operands_.insert(operands_.end(), operands.begin(), operands.end());
  return push(kind, operands.size(), begin);
}

NodeId Graph::add_edit(Kind kind, NodeId target, std::span<const NodeId> operands) {
  const auto begin = static_cast<std::int64_t>(operands_.size());
  operands_.push_back(target);
  operands_.insert(operands_.end(), operands.begin(), operands.end());
  const NodeId edit = push(kind, operands.size() + 1, begin);
  const auto last = static_cast<NodeId>(nodes_[target].value >> 32);
  nodes_[last == 0 ? target : last].next_edit = edit % (1U << kEditBits);
  nodes_[target].value = (std::int64_t{edit} << 32) | first_operand_id(target);
  return edit;
}

void Graph::collect_items(NodeId node, std::vector<Item>& items) const {
  if (kind(node) == Kind::tuple || kind(node) == Kind::frozen_set) {
    for (const NodeId item : operands(node)) items.push_back({kNone, item, kNone});
  }
  for (NodeId edit = next_edit(node); edit != kNone; edit = next_edit(edit)) {
    if (kind(edit) == Kind::set_state) continue;
    const auto added = operands(edit);
    const bool keyed = kind(edit) == Kind::set_items;
    for (std::uint32_t i = 1; i < added.size(); i += keyed ? 2 : 1) {
      items.push_back(
          {keyed ? added[i] : kNone, added[keyed ? i + 1 : i], first_operand_id(edit) + i});
    }
  }
}

std::vector<Item> Graph::items(NodeId node) const {
  std::vector<Item> items;
  // Python 2 pickles an OrderedDict as a call with a list of [key, value] lists.
  if (callee(node) == GlobalName{"collections", "OrderedDict"} && arguments(node).size() == 1) {
    std::vector<Item> pairs;
    collect_items(arguments(node)[0], pairs);
    for (const Item& pair : pairs) {
      std::vector<Item> halves;
      collect_items(pair.value, halves);
      if (halves.size() != 2) break;
      items.push_back({halves[0].value, halves[1].value, pair.operand_id});
    }
  }
  collect_items(node, items);
  return items;
}

NodeId Graph::state(NodeId node) const {
  NodeId state = kNone;
  for (NodeId edit = next_edit(node); edit != kNone; edit = next_edit(edit)) {
    if (kind(edit) == Kind::set_state) state = operands(edit)[1];
  }
  return state;
}

std::vector<GlobalName> Graph::globals() const {
  std::set<GlobalName> names;
  for (NodeId node = 0; node < size(); ++node) {
    if (const auto name = as_global(node)) names.insert(*name);
  }
  return {names.begin(), names.end()};
}

}  // namespace tensorlift::pickle
