// What a pickle describes, as plain data: values, the calls that would make them, and later edits.
//
// Nodes are stored in the order in which an unpickler would act, and operands come before the node
// that uses them. Cycles arise only through edits. So one pass over the nodes rebuilds the objects,
// with no recursion.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "base/limits.h"

namespace tensorlift::pickle {

using NodeId = std::uint32_t;

enum class Kind : std::uint8_t {
  // Values in the node itself.
  none,
  boolean,
  integer,
  real,
  extension,  // A code in Python's copyreg registry.
  // Values that are text.
  string,          // UTF-8.
  escaped_string,  // Protocol 0's raw-unicode-escape.
  python2_string,  // Bytes in an encoding that the caller chooses.
  bytes,
  byte_array,
  binary_integer,   // Little-endian two's complement, over 8 bytes.
  decimal_integer,  // Digits, beyond int64_t.
  // Containers that start empty, and are filled by edits.
  list,
  dict,
  set,
  // Values with operands.
  tuple,
  frozen_set,
  global,      // module, name
  call,        // function, arguments
  new_object,  // class, arguments[, keyword arguments]
  instance,    // class, arguments: Python 2's old-style classes
  persistent,  // id
  external,    // No operands: a value that the file format, not a pickle, describes.
  // Edits. The first operand is the target.
  append,     // items...
  add,        // items...
  set_items,  // key, value...
  set_state,  // state
};

constexpr bool has_text(Kind kind) {
  return kind >= Kind::string && kind <= Kind::decimal_integer;
}

constexpr bool has_operands(Kind kind) {
  return kind >= Kind::tuple;
}

constexpr bool is_edit(Kind kind) {
  return kind >= Kind::append;
}

// An element of a container. `operand_id` identifies its place there, or is kNone if it cannot be
// dropped.
struct Item {
  NodeId key;  // kNone in a sequence.
  NodeId value;
  std::uint32_t operand_id;
};

struct GlobalName {
  std::string_view module;
  std::string_view name;

  friend auto operator<=>(const GlobalName&, const GlobalName&) = default;
};

[[noreturn]] void refuse_value_count();

// Throws `limit` if `count` values are too many.
inline void check_value_count(std::size_t count) {
  if (count > limits::kPickleValues) refuse_value_count();
}

inline void check_graph_size(std::size_t nodes, std::size_t operands) {
  check_value_count(std::max(nodes, operands / 4));
}

// Views that it returns last until the next addition.
class Graph {
 public:
  struct Counts {
    std::size_t nodes;
    std::size_t operands;
    std::size_t discarded;
  };

  Counts counts() const { return {nodes_.size(), operands_.size(), discarded_.size()}; }

  void reserve(std::size_t nodes, std::size_t operands) {
    nodes_.reserve(nodes);
    operands_.reserve(operands);
  }

  std::size_t capacity() const { return nodes_.capacity(); }

  NodeId add_value(Kind kind, std::int64_t value = 0);
  NodeId add_text(Kind kind, std::string_view text);
  NodeId add_node(Kind kind, std::span<const NodeId> operands);
  NodeId add_edit(Kind kind, NodeId target, std::span<const NodeId> operands);

  // Records a value that the pickle made and threw away: making it may still have effects.
  void discard(NodeId node) {
    check_value_count(discarded_.size());
    discarded_.push_back(node);
  }

  const std::vector<NodeId>& discarded() const { return discarded_; }

  NodeId size() const { return static_cast<NodeId>(nodes_.size()); }

  Kind kind(NodeId node) const { return static_cast<Kind>(nodes_[node].kind); }

  // The bits of a `real`; the value of a `boolean`, `integer` or `extension`.
  std::int64_t value(NodeId node) const { return nodes_[node].value; }

  std::string_view text(NodeId node) const {
    return {text_.data() + nodes_[node].value, nodes_[node].count};
  }

  std::span<const NodeId> operands(NodeId node) const {
    if (!has_operands(kind(node))) return {};
    return {operands_.data() + first_operand_id(node), nodes_[node].count};
  }

  // The operands of all nodes are numbered in one series. This is the first of this node's.
  std::uint32_t first_operand_id(NodeId node) const {
    return static_cast<std::uint32_t>(nodes_[node].value);
  }

  // For a value, its first edit; for an edit, the next one of the same target; kNone at the end.
  NodeId next_edit(NodeId node) const {
    const NodeId edit = nodes_[node].next_edit;
    return edit == 0 ? kNone : edit;
  }

  std::optional<std::int64_t> as_integer(NodeId node) const {
    if (kind(node) != Kind::integer && kind(node) != Kind::boolean) return std::nullopt;
    return value(node);
  }

  std::optional<std::string_view> as_string(NodeId node) const {
    if (kind(node) < Kind::string || kind(node) > Kind::bytes) return std::nullopt;
    return text(node);
  }

  std::optional<GlobalName> as_global(NodeId node) const {
    if (kind(node) != Kind::global) return std::nullopt;
    return GlobalName{text(operands(node)[0]), text(operands(node)[1])};
  }

  // The function of a `call` or the class of a `new_object`, if it is a global.
  std::optional<GlobalName> callee(NodeId node) const {
    if (kind(node) != Kind::call && kind(node) != Kind::new_object) return std::nullopt;
    return as_global(operands(node)[0]);
  }

  // The operands of a tuple. Empty for any other node.
  std::span<const NodeId> tuple_items(NodeId node) const {
    return kind(node) == Kind::tuple ? operands(node) : std::span<const NodeId>();
  }

  // The positional arguments of a `call`, `new_object` or `instance`.
  std::span<const NodeId> arguments(NodeId node) const { return tuple_items(operands(node)[1]); }

  // The elements of a tuple, list, set or mapping, whatever its class.
  std::vector<Item> items(NodeId node) const;

  // What the last `set_state` gave this node, or kNone.
  NodeId state(NodeId node) const;

  // Every global, once, sorted.
  std::vector<GlobalName> globals() const;

 private:
  static constexpr unsigned kKindBits = 5;
  static constexpr unsigned kEditBits = 32 - kKindBits;
  static_assert(static_cast<unsigned>(Kind::set_state) < 1U << kKindBits);
  static_assert(limits::kPickleValues < std::uint64_t{1} << kEditBits);

  // Sixteen bytes, so that as many as the limit allows take 512 MiB.
  struct Node {
    std::uint32_t kind : kKindBits;
    NodeId next_edit : kEditBits;  // Zero for none: an edit is never the first node.
    std::uint32_t count;           // Of operands, or of bytes of text.
    // Or where the text begins. In a node that can be edited, the lower half is where its operands
    // begin, and the upper half is its last edit.
    std::int64_t value;
  };

  NodeId push(Kind kind, std::size_t count, std::int64_t value);
  void collect_items(NodeId node, std::vector<Item>& items) const;

  std::vector<Node> nodes_;
  std::vector<NodeId> operands_;
  std::string text_;
  std::vector<NodeId> discarded_;
};

}  // namespace tensorlift::pickle
