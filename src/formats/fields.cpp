#include "formats/fields.h"

#include "base/limits.h"
#include "formats/torch_pickle.h"

namespace tensorlift {

void Fields::spend(std::uint64_t steps) {
  steps_ += steps;
  if (steps_ > limits::kReuseFreeValues + (limits::kReuseRatio * graph_.size())) {
    fail(ErrorKind::limit, "it repeats its values, over the limit for a pickle of its size");
  }
}

std::vector<pickle::Item> Fields::items(NodeId container) {
  if (container == kNone) return {};
  for (NodeId edit = container; edit != kNone; edit = graph_.next_edit(edit)) spend(1);
  std::vector<pickle::Item> found = graph_.items(container);
  spend(found.size());
  return found;
}

NodeId Fields::find(NodeId owner, std::string_view name) {
  std::vector<pickle::Item> found = items(owner);
  if (found.empty() && owner != kNone) found = items(graph_.state(owner));
  for (const pickle::Item& item : found) {
    if (item.key == kNone || graph_.as_string(item.key) != name) continue;
    return graph_.kind(item.value) == pickle::Kind::none ? kNone : item.value;
  }
  return kNone;
}

NodeId Fields::get(NodeId owner, std::string_view name) {
  const NodeId node = find(owner, name);
  if (node == kNone) corrupt("the field {} is missing", quote(name));
  return node;
}

std::string Fields::text(NodeId node) {
  const auto found = node == kNone ? std::nullopt : graph_.as_string(node);
  if (!found) corrupt("a name is not a string");
  spend(found->size() / 16);
  return std::string(*found);
}

std::uint64_t Fields::count(NodeId owner, std::string_view name) {
  return count_at(graph_, get(owner, name), name);
}

Dimensions Fields::dimensions(NodeId node) {
  if (graph_.callee(node) == pickle::GlobalName{"torch", "Size"} &&
      graph_.arguments(node).size() == 1) {
    node = graph_.arguments(node)[0];
  }
  if (graph_.kind(node) != pickle::Kind::tuple && graph_.kind(node) != pickle::Kind::list) {
    corrupt("a shape is not a sequence");
  }
  Dimensions sizes;
  for (const pickle::Item& item : items(node)) {
    sizes.push_back(static_cast<std::int64_t>(count_at(graph_, item.value, "a size")));
    check_rank(sizes.size());
  }
  return sizes;
}

}  // namespace tensorlift
