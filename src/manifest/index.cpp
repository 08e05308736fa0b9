#include "manifest/index.h"

#include <algorithm>
#include <bit>

#include "base/limits.h"
#include "manifest/rebuild.h"

namespace tensorlift {
namespace {

using pickle::Graph;
using pickle::Kind;

// A container that several paths lead to is named under each, so that tied modules keep all their
// names. Paths can be exponentially many: after this many steps, it is named under its first only.
constexpr std::uint64_t kRevisitSteps = 1'000'000;

struct Child {
  std::string label;
  NodeId node;
  std::uint32_t operand_id = kNone;
  bool is_part = false;
  bool is_inlined = false;  // Its children are named as if they were its parent's.
};

struct Frame {
  NodeId node;
  std::uint32_t entry;
  std::vector<Child> children;
  std::size_t next = 0;
};

class IndexBuilder {
 public:
  explicit IndexBuilder(const Manifest& manifest)
      : manifest_(manifest), graph_(manifest.graph), seen_(graph_.size()), open_(graph_.size()) {}

  std::shared_ptr<const Index> run() {
    index_->tensors.reserve(manifest_.tensors.size());
    walk({"", manifest_.root});
    if (manifest_.constants != kNone) {
      std::size_t number = 0;
      for (const NodeId constant : graph_.tuple_items(manifest_.constants)) {
        walk({fmt::format("CONSTANTS.c{}", number++), constant});
      }
    }
    return index_;
  }

 private:
  void walk(const Child& root) {
    visit(root, kNone);
    while (!stack_.empty()) {
      Frame& frame = stack_.back();
      if (frame.next == frame.children.size()) {
        open_[frame.node] = false;
        stack_.pop_back();
      } else {
        const Child child = std::move(frame.children[frame.next++]);
        visit(child, frame.entry);
      }
    }
  }

  void visit(const Child& child, std::uint32_t parent) {
    const NodeId node = unwrap(child.node);
    const auto tensor = tensor_at(manifest_, node);
    const std::uint32_t entry = child.is_inlined && !tensor ? parent : add(child, parent, tensor);
    if (is_scalar(node) || open_[node]) return;
    const bool revisit = seen_[node];
    if (revisit && revisit_steps_ > kRevisitSteps) return;
    seen_[node] = true;
    auto children = tensor ? children_of(*tensor) : children_of(node, entry, revisit);
    if (children.empty()) return;
    open_[node] = true;
    stack_.push_back({node, entry, std::move(children)});
  }

  std::uint32_t add(const Child& child, std::uint32_t parent,
                    const std::optional<TensorValue>& tensor) {
    auto& entries = index_->entries;
    const auto id = static_cast<std::uint32_t>(entries.size());
    Entry entry{
        .name = child.label, .node = child.node, .parent = parent, .operand_id = child.operand_id};
    if (parent != kNone && parent != 0) entry.name = entries[parent].name + "." + child.label;
    spend(entry.name.size());
    entry.is_part = child.is_part;
    entry.is_prunable = (id == 0 || child.operand_id != kNone) && is_dict(child.node);
    if (tensor) {
      entry.is_tensor = true;
      entry.dense = tensor->dense;
    }
    Entry& added = entries.emplace_back(std::move(entry));
    if (!tensor || index_->tensors.try_emplace(added.name, id).second) return id;
    // {"a.b": x} beside {"a": {"b": y}}, or 1 beside "1".
    const std::string plain = added.name;
    do {
      added.name = fmt::format("{}#{}", plain, ++repeats_[plain] + 1);
    } while (!index_->tensors.try_emplace(added.name, id).second);
    return id;
  }

  void spend(std::size_t name_bytes) {
    name_bytes_ += name_bytes + 1;
    if (name_bytes_ > limits::kNameBytes) {
      fail(ErrorKind::limit, "the names of its values are over the limit of {} bytes in all",
           limits::kNameBytes);
    }
  }

  // TorchScript wraps lists and dicts in calls that only record their types.
  NodeId unwrap(NodeId node) const {
    node = manifest_.resolve_alias(node);
    const auto callee = graph_.callee(node);
    const bool wraps =
        callee && callee->module == "torch.jit._pickle" && !graph_.arguments(node).empty();
    return wraps ? graph_.arguments(node)[0] : node;
  }

  bool is_scalar(NodeId node) const { return tensorlift::is_scalar(graph_, node); }

  bool is_dict(NodeId node) const {
    const auto callee = graph_.callee(node);
    return graph_.kind(node) == Kind::dict ||
           (callee && callee->module == "collections" &&
            (callee->name == "OrderedDict" || callee->name == "defaultdict"));
  }

  std::string label(NodeId key, std::size_t position) {
    if (key != kNone) {
      if (const auto text = graph_.as_string(key)) {
        spend(text->size());
        return std::string(*text);
      }
      switch (graph_.kind(key)) {
        case Kind::none: return "None";
        case Kind::boolean: return graph_.value(key) != 0 ? "True" : "False";
        case Kind::integer: return std::to_string(graph_.value(key));
        case Kind::real: return fmt::format("{}", std::bit_cast<double>(graph_.value(key)));
        default: break;
      }
    }
    return std::to_string(position);
  }

  std::vector<Child> children_of(const TensorValue& tensor) {
    std::vector<Child> children;
    for (const Part& part : tensor.parts) {
      if (is_scalar(part.node)) continue;
      children.push_back({.label = std::string(part.name), .node = part.node, .is_part = true});
    }
    add_state(tensor.state, children);
    return children;
  }

  std::vector<Child> children_of(NodeId node, std::uint32_t entry, bool revisit) {
    const Entry& owner = index_->entries[entry];
    const bool prunable = owner.is_prunable && owner.node == node;
    const bool is_state = owner.node != node;
    const std::vector<pickle::Item> items = graph_.items(node);
    if (revisit) {
      revisit_steps_ += items.size();
      for (NodeId edit = node; edit != kNone; edit = graph_.next_edit(edit)) ++revisit_steps_;
    }
    std::vector<Child> children;
    if (prunable) children.reserve(items.size());
    for (std::size_t i = 0; i < items.size(); ++i) {
      const auto [key, value, operand_id] = items[i];
      if (!prunable && is_scalar(value)) continue;
      Child child{label(key, i), value, prunable ? operand_id : kNone};
      child.is_inlined = is_state && (child.label == "_parameters" || child.label == "_buffers" ||
                                      child.label == "_modules");
      children.push_back(std::move(child));
    }
    const Kind kind = graph_.kind(node);
    if ((kind == Kind::call || kind == Kind::new_object) && !is_dict(node)) {
      add_state(graph_.operands(node)[1], children);  // The fields of a named tuple, for one.
    }
    add_state(graph_.state(node), children);
    return children;
  }

  void add_state(NodeId state, std::vector<Child>& children) const {
    if (state == kNone || is_scalar(state)) return;
    children.push_back({.label = "state", .node = state, .is_inlined = true});
  }

  const Manifest& manifest_;
  const Graph& graph_;
  std::shared_ptr<Index> index_ = std::make_shared<Index>();
  std::vector<Frame> stack_;
  std::vector<bool> seen_;
  std::vector<bool> open_;
  std::unordered_map<std::string, std::uint32_t> repeats_;
  std::uint64_t revisit_steps_ = 0;
  std::uint64_t name_bytes_ = 0;
};

}  // namespace

const Entry& Index::tensor(std::string_view name) const {
  const auto found = tensors.find(name);
  if (found == tensors.end())
    fail(ErrorKind::invalid_argument, "no tensor is named {}", quote(name));
  return entries[found->second];
}

bool is_scalar(const Graph& graph, NodeId node) {
  return graph.kind(node) < Kind::list || graph.kind(node) == Kind::global;
}

std::shared_ptr<const Index> build_index(const Manifest& manifest) {
  return IndexBuilder(manifest).run();
}

std::string describe_storage(const Manifest& manifest, std::uint32_t storage) {
  std::string by_key = "storage " + quote(manifest.storages[storage].key);
  try {
    for (const Entry& entry : manifest.index().entries) {
      const bool is_bare = entry.dense == kNone;
      const std::uint32_t reference =
          is_bare ? manifest.reference_at(entry.node) : manifest.tensors[entry.dense].reference;
      if (reference == kNone || manifest.references[reference].storage != storage) continue;
      const std::string kind = is_bare ? "storage" : "tensor";
      return entry.name.empty() ? "the " + kind : kind + " " + quote(entry.name);
    }
  } catch (const Error&) {
    return by_key;  // The error being described matters more than a limit on names.
  }
  return by_key;
}

}  // namespace tensorlift
