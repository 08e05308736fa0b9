// Turns the selected part of a graph into Python objects, in one pass and in the pickle's order.
#include <algorithm>
#include <bit>

#include "request.h"

namespace tensorlift::python {
namespace {

using pickle::Kind;

class Replay {
 public:
  Replay(const Request& request, nb::handle builder, const nb::list& finished)
      : request_(request),
        manifest_(*request.manifest),
        graph_(manifest_.graph),
        nodes_(request.selection.nodes),
        builder_(builder),
        finished_(finished) {}

  List<nb::any> run() {
    constexpr std::size_t kNodesBetweenSignals = 1 << 14;
    objects_.reserve(nodes_.size());
    if (nodes_.size() > graph_.size() / 16) positions_.resize(graph_.size(), kNone);
    for (const NodeId node : nodes_) {
      if (objects_.size() % kNodesBetweenSignals == 0 && PyErr_CheckSignals() != 0) {
        throw nb::python_error();
      }
      if (!positions_.empty()) positions_[node] = static_cast<std::uint32_t>(objects_.size());
      objects_.push_back(is_edit(graph_.kind(node)) ? edit(node) : make(node));
    }
    List<nb::any> results;
    for (const NodeId node : request_.results) results.append(object(node));
    return results;
  }

 private:
  nb::object& object(NodeId node) {
    if (!positions_.empty()) return objects_.at(positions_[node]);
    return objects_.at(
        static_cast<std::size_t>(std::ranges::lower_bound(nodes_, node) - nodes_.begin()));
  }

  nb::list objects(std::span<const NodeId> nodes) {
    nb::list listed;
    for (const NodeId node : nodes) listed.append(object(node));
    return listed;
  }

  nb::object make(NodeId node) {
    const Kind kind = graph_.kind(node);
    if (has_text(kind)) return make_text(kind, graph_.text(node));
    if (kind >= Kind::call) {
      const std::uint32_t dense = next_dense(node);
      if (dense != kNone && manifest_.tensors[dense].is_leaf) return make_leaf(dense);
    }
    const auto operands = graph_.operands(node);
    switch (kind) {
      case Kind::boolean: return nb::bool_(graph_.value(node) != 0);
      case Kind::integer: return nb::int_(graph_.value(node));
      case Kind::real: return nb::float_(std::bit_cast<double>(graph_.value(node)));
      case Kind::extension: return builder_.attr("extension")(graph_.value(node));
      case Kind::list: return nb::list();
      case Kind::dict: return nb::dict();
      case Kind::set: return nb::set();
      case Kind::tuple: return checked(PyList_AsTuple(objects(operands).ptr()));
      case Kind::frozen_set: return checked(PyFrozenSet_New(objects(operands).ptr()));
      case Kind::global:
        return builder_.attr("find_class")(to_str(graph_.text(operands[0])),
                                           to_str(graph_.text(operands[1])));
      case Kind::call: return builder_.attr("call")(object(operands[0]), object(operands[1]));
      case Kind::new_object: return builder_.attr("new")(*objects(operands));
      case Kind::instance: return builder_.attr("instantiate")(*objects(operands));
      case Kind::persistent: return make_persistent(node);
      default: return nb::none();
    }
  }

  // The selection's tensors come in the order of their nodes.
  std::uint32_t next_dense(NodeId node) {
    const auto& tensors = request_.selection.tensors;
    if (made_ == tensors.size() || manifest_.tensors[tensors[made_]].node != node) return kNone;
    return tensors[made_++];
  }

  nb::object make_text(Kind kind, std::string_view text) {
    const char* const data = text.data();
    const auto size = static_cast<Py_ssize_t>(text.size());
    const nb::handle integer(reinterpret_cast<PyObject*>(&PyLong_Type));
    switch (kind) {
      case Kind::string: return checked(PyUnicode_DecodeUTF8(data, size, "surrogatepass"));
      case Kind::escaped_string:
        return checked(PyUnicode_DecodeRawUnicodeEscape(data, size, nullptr));
      case Kind::python2_string: return builder_.attr("decode")(to_bytes(text));
      case Kind::byte_array: return checked(PyByteArray_FromStringAndSize(data, size));
      case Kind::binary_integer:
        return integer.attr("from_bytes")(to_bytes(text), "little", nb::arg("signed") = true);
      case Kind::decimal_integer: return integer(to_bytes(text));
      default: return to_bytes(text);
    }
  }

  nb::object make_leaf(std::uint32_t id) {
    const Dense& dense = manifest_.tensors[id];
    const std::uint32_t block = request_.block_of(dense.reference);
    nb::object tensor = finished_[block];
    if (tensor.is_none() || request_.layout.blocks[block].sole_tensor != id) {
      return builder_.attr("leaf")(PlainTensor(manifest_, dense));
    }
    if (dense.requires_grad) tensor.attr("requires_grad") = true;
    return tensor;
  }

  nb::object make_persistent(NodeId node) {
    const std::uint32_t reference = manifest_.reference_at(node);
    if (reference == kNone) return object(manifest_.resolve_alias(node));
    return builder_.attr("storage")(reference);
  }

  nb::object edit(NodeId node) {
    const Kind kind = graph_.kind(node);
    const auto operands = graph_.operands(node);
    nb::object& target = object(operands[0]);
    if (kind == Kind::set_state) {
      target = builder_.attr("set_state")(target, object(operands[1]));
      return {};
    }
    nb::list items;
    const std::uint32_t step = kind == Kind::set_items ? 2 : 1;
    for (std::uint32_t i = 1; i < operands.size(); i += step) {
      if (request_.selection.dropped_operands.contains(graph_.first_operand_id(node) + i)) continue;
      for (const NodeId item : operands.subspan(i, step)) items.append(object(item));
    }
    if (kind == Kind::set_items && PyDict_CheckExact(target.ptr())) {
      for (std::size_t i = 0; i < items.size(); i += 2) {
        if (PyDict_SetItem(target.ptr(), items[i].ptr(), items[i + 1].ptr()) != 0) {
          throw nb::python_error();
        }
      }
    } else {
      builder_.attr(kind == Kind::set_items ? "set_items"
                    : kind == Kind::add     ? "add"
                                            : "extend")(target, items);
    }
    return {};
  }

  const Request& request_;
  const Manifest& manifest_;
  const pickle::Graph& graph_;
  const std::vector<NodeId>& nodes_;
  nb::handle builder_;
  const nb::list& finished_;
  std::vector<nb::object> objects_;       // Beside `nodes_`.
  std::vector<std::uint32_t> positions_;  // In `objects_`, by node, if many are selected.
  std::size_t made_ = 0;                  // Of the selection's tensors.
};

}  // namespace

List<nb::any> build(const Request& request, nb::handle builder, const List<nb::any>& finished) {
  Replay replay(request, builder, finished);
  return trapping_exit([&] { return replay.run(); });
}

}  // namespace tensorlift::python
