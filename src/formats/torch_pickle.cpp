#include "formats/torch_pickle.h"

#include <algorithm>
#include <memory_resource>
#include <unordered_map>

#include "base/dtype_traits.h"
#include "base/limits.h"
#include "manifest/rebuild.h"
#include "pickle/reader.h"

namespace tensorlift {
namespace {

using pickle::GlobalName;
using pickle::Graph;
using pickle::Kind;

class Linker {
 public:
  explicit Linker(Manifest& manifest) : manifest_(manifest), graph_(manifest.graph) {
    if (manifest.storages.empty()) storages_.reserve(manifest.storages.capacity());
  }

  void link(NodeId node) {
    if (graph_.kind(node) == Kind::persistent) return link_persistent(node);
    if (graph_.kind(node) < Kind::call) return;
    const auto rebuild = rebuild_at(graph_, node);
    if (!rebuild) return;
    const std::string_view function = rebuild->function;
    if (function == "tensor" || function == "tensor_v2" || function == "tensor_v3" ||
        function == "qtensor") {
      link_dense(node, *rebuild);
    } else if (function == "meta_tensor_no_storage") {
      link_meta(node, *rebuild);
    } else if (function.starts_with("device_tensor_") || function == "xla_tensor") {
      link_device_tensor(*rebuild);
    }
    if (function == "sparse_tensor" || function == "nested_tensor" || function == "qtensor") {
      link_parts(node);
    }
  }

 private:
  // ("storage", class, key, location, count[, view]) or ("module", class, file, source).
  void link_persistent(NodeId node) {
    const auto id = graph_.tuple_items(graph_.operands(node)[0]);
    const auto type = id.size() < 2 ? std::nullopt : graph_.as_string(id[0]);
    if (type == "module") {
      manifest_.aliases[node] = manifest_.resolve_alias(id[1]);
      return;
    }
    if (type != "storage" || id.size() < 5) corrupt("a persistent id does not name a storage");
    Reference reference{.node = node, .dtype = storage_dtype_at(graph_, id[1])};
    const auto bytes_at = [&](NodeId count) {
      return checked_multiply(count_at(graph_, count, "a storage's size"),
                              element_bytes(reference.dtype));
    };
    reference.size_bytes = bytes_at(id[4]);
    reference.storage = storage(key_at(graph_, id[2], "a storage's key"), id[3], reference);
    if (id.size() > 5 && graph_.kind(id[5]) != Kind::none) {
      const auto view = graph_.tuple_items(id[5]);
      if (view.size() != 3) corrupt("a storage's view is malformed");
      reference.offset_bytes = bytes_at(view[1]);
      reference.size_bytes = bytes_at(view[2]);
    }
    manifest_.add_reference(reference);
  }

  std::uint32_t storage(const std::string& key, NodeId location, const Reference& reference) {
    const auto [known, is_new] = storages_.try_emplace(key, kNone);
    if (is_new) {
      known->second = manifest_.add_storage(key, key_at(graph_, location, "a storage's device"),
                                            {.size_bytes = reference.size_bytes});
    }
    const std::uint64_t size_bytes = manifest_.storages[known->second].extent.size_bytes;
    if (size_bytes != reference.size_bytes) {
      corrupt("storage {} is given two sizes, {} and {} bytes", quote(key), size_bytes,
              reference.size_bytes);
    }
    return known->second;
  }

  // (storage, offset, size, stride[, requires_grad, hooks[, dtype][, metadata]])
  void link_dense(NodeId node, const Rebuild& rebuild) {
    const auto arguments = rebuild.arguments;
    const bool typed = rebuild.function == "tensor_v3";
    const std::size_t usual = rebuild.function == "tensor"      ? 4
                              : rebuild.function == "tensor_v2" ? 6
                                                                : 7;
    if (arguments.size() < usual) corrupt("a tensor lacks some of its fields");
    Dense dense{.node = node, .reference = manifest_.reference_at(arguments[0])};
    if (dense.reference == kNone) {
      // Such as a storage that pickled itself, by calling torch.load on its own bytes.
      if (graph_.kind(arguments[0]) == Kind::call) return;
      corrupt("a tensor's storage is not a storage");
    }
    dense.dtype = typed ? dtype_at(arguments[6]) : manifest_.references[dense.reference].dtype;
    dense.offset = count_at(graph_, arguments[1], "a tensor's offset");
    dense.is_leaf = arguments.size() == usual && !rebuild.wrapped && !is_quantized(dense.dtype) &&
                    rebuild.function != "qtensor" && graph_.kind(node) == Kind::call;
    if (dense.is_leaf && usual > 4) {
      dense.is_leaf = graph_.kind(arguments[4]) == Kind::boolean && has_no_hooks(arguments[5]);
      dense.requires_grad = dense.is_leaf && graph_.value(arguments[4]) != 0;
    }
    dense.is_lazy = arguments.size() > usual && has_lazy_bit(arguments[usual]);
    add(dense, arguments[2], arguments[3]);
  }

  // (dtype, size, stride, requires_grad)
  void link_meta(NodeId node, const Rebuild& rebuild) {
    if (rebuild.arguments.size() != 4) corrupt("a meta tensor lacks some of its fields");
    add({.node = node, .dtype = dtype_at(rebuild.arguments[0])}, rebuild.arguments[1],
        rebuild.arguments[2]);
  }

  // (data, dtype, device, requires_grad): the data is a CPU copy, made only to be saved.
  void link_device_tensor(const Rebuild& rebuild) {
    if (rebuild.arguments.size() != 4) corrupt("a device's tensor lacks some of its fields");
    const std::uint32_t location =
        manifest_.add_location(key_at(graph_, rebuild.arguments[2], "a tensor's device"));
    if (const Reference* reference = reference_of(rebuild.arguments[0])) {
      manifest_.storages[reference->storage].location = location;
    }
  }

  void link_parts(NodeId node) {
    for (const Part& part : tensor_at(manifest_, node).value_or(TensorValue()).parts) {
      if (Reference* reference = reference_of(part.node)) reference->role = part.role;
    }
  }

  Reference* reference_of(NodeId tensor) {
    const std::uint32_t dense = manifest_.dense_at(tensor);
    if (dense == kNone || manifest_.tensors[dense].reference == kNone) return nullptr;
    return &manifest_.references[manifest_.tensors[dense].reference];
  }

  void add(const Dense& dense, NodeId shape, NodeId strides) {
    read_dimensions(shape, shape_);
    read_dimensions(strides, strides_);
    manifest_.add_dense(dense, shape_, strides_);
  }

  void read_dimensions(NodeId node, std::vector<std::int64_t>& out) const {
    if (graph_.callee(node) == GlobalName{"torch", "Size"} && graph_.arguments(node).size() == 1) {
      node = graph_.arguments(node)[0];
    }
    out.clear();
    const auto add_one = [&](NodeId item) {
      const auto value = graph_.as_integer(item);
      if (!value) corrupt("a tensor's shape or strides hold something other than integers");
      out.push_back(*value);
      check_rank(out.size());
    };
    if (graph_.kind(node) == Kind::tuple) {
      for (const NodeId item : graph_.operands(node)) add_one(item);
    } else if (graph_.kind(node) == Kind::list) {
      for (const pickle::Item& item : graph_.items(node)) add_one(item.value);
    } else {
      corrupt("a tensor's shape or strides are not a sequence");
    }
  }

  DType dtype_at(NodeId node) const {
    const auto global = graph_.as_global(node);
    if (!global || global->module != "torch") corrupt("a tensor's dtype is not a dtype");
    const auto dtype = parse_dtype(global->name);
    if (!dtype) fail(ErrorKind::unsupported, "the dtype {} is unknown", quote(global->name));
    return *dtype;
  }

  bool has_lazy_bit(NodeId metadata) const {
    // torch writes a few keys, in one edit. A hostile file could repeat a huge dict.
    const NodeId edit = graph_.next_edit(metadata);
    if (edit == kNone) return false;
    const auto operands = graph_.operands(edit);
    return std::ranges::any_of(
        operands.first(std::min<std::size_t>(operands.size(), 16)), [this](NodeId operand) {
          return graph_.as_string(operand) == "conj" || graph_.as_string(operand) == "neg";
        });
  }

  bool has_no_hooks(NodeId node) const {
    return graph_.kind(node) == Kind::none ||
           (graph_.callee(node) == GlobalName{"collections", "OrderedDict"} &&
            graph_.arguments(node).empty() && graph_.next_edit(node) == kNone);
  }

  Manifest& manifest_;
  const Graph& graph_;
  std::pmr::monotonic_buffer_resource nodes_;
  std::pmr::unordered_map<std::string, std::uint32_t> storages_{&nodes_};
  std::vector<std::int64_t> shape_;
  std::vector<std::int64_t> strides_;
};

}  // namespace

NodeId read_torch_pickle(Manifest& manifest, Cursor& cursor) {
  const NodeId first = manifest.graph.size();
  const NodeId root = pickle::read(cursor, manifest.graph);
  Linker linker(manifest);
  for (NodeId node = first; node < manifest.graph.size(); ++node) linker.link(node);
  return root;
}

std::uint64_t count_at(const Graph& graph, NodeId node, std::string_view what) {
  const auto value = graph.as_integer(node);
  if (!value || *value < 0) corrupt("{} is negative, too large or not an integer", what);
  return static_cast<std::uint64_t>(*value);
}

std::string key_at(const Graph& graph, NodeId node, std::string_view what) {
  if (const auto number = graph.as_integer(node)) return std::to_string(*number);
  const auto text = graph.as_string(node);
  if (!text) corrupt("{} is not a string", what);
  if (text->size() > limits::kKeyBytes) {
    fail(ErrorKind::limit, "{} is over the limit of {} bytes", what, limits::kKeyBytes);
  }
  return std::string(*text);
}

DType storage_dtype_at(const Graph& graph, NodeId node) {
  const auto global = graph.as_global(node);
  if (!global) corrupt("a storage's class is not a class");
  const auto dtype = dtype_of_storage_class(global->name);
  if (!dtype) fail(ErrorKind::unsupported, "the storage class {} is unknown", quote(global->name));
  return *dtype;
}

}  // namespace tensorlift
