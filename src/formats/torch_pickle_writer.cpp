#include "formats/torch_pickle_writer.h"

#include <unordered_map>

#include "base/dtype_traits.h"
#include "formats/torch_pickle.h"
#include "manifest/index.h"
#include "manifest/rebuild.h"
#include "pickle/emitter.h"

namespace tensorlift {
namespace {

// It goes depth first, as Python's pickler does, with a stack of its own.
class TorchPickleWriter {
 public:
  TorchPickleWriter(const Manifest& manifest, const Selection& selection, const Layout& layout)
      : manifest_(manifest),
        graph_(manifest.graph),
        selection_(selection),
        layout_(layout),
        memo_(graph_.size(), kNone) {}

  std::string run(const PickleRoot& root) {
    if (root.node != kNone) {
      write(root.node);
      return out_.finish();
    }
    out_.opcodes("}(");
    for (const auto& [name, node] : root.items) {
      out_.string(name);
      write(node);
    }
    out_.opcodes("u");
    return out_.finish();
  }

 private:
  using Kind = pickle::Kind;
  enum class Action : std::uint8_t { begin, end, dtype };

  struct Task {
    Action action;
    std::uint32_t subject;  // A node, or a DType.
  };

  void write(NodeId root) {
    for (tasks_ = {{Action::begin, root}}; !tasks_.empty();) {
      const auto [action, subject] = tasks_.back();
      tasks_.pop_back();
      if (action == Action::begin) begin(manifest_.resolve_alias(subject));
      if (action == Action::end) end(subject);
      if (action == Action::dtype) write_dtype(static_cast<DType>(subject));
    }
  }

  void begin(NodeId node) {
    const Kind kind = graph_.kind(node);
    if (memo_[node] != kNone) return out_.recall(memo_[node]);
    if (kind < Kind::string) return out_.atom(graph_, node);
    if (const auto name = graph_.as_global(node)) return out_.global(*name);
    if (pickle::is_edit(kind)) return begin_edit(node);
    const std::uint32_t dense = manifest_.dense_at(node);
    if (dense != kNone && manifest_.tensors[dense].is_leaf) {
      write_leaf(manifest_.tensors[dense]);
    } else if (const std::uint32_t reference = manifest_.reference_at(node); reference != kNone) {
      write_whole_storage(reference);
    } else if (!pickle::has_operands(kind) || kind == Kind::external) {
      out_.atom(graph_, node);
    } else {
      return begin_operands(node);
    }
    made(node);
  }

  void begin_operands(NodeId node) {
    const Kind kind = graph_.kind(node);
    note_cast(node);
    if (kind == Kind::tuple || kind == Kind::frozen_set || kind == Kind::instance)
      out_.opcodes("(");
    std::vector<NodeId> operands(graph_.operands(node).begin(), graph_.operands(node).end());
    if (kind == Kind::instance) {
      operands.resize(1);
      operands.insert(operands.end(), graph_.arguments(node).begin(), graph_.arguments(node).end());
    }
    tasks_.push_back({Action::end, node});
    const auto cast = casts_.find(node);
    for (std::size_t i = operands.size(); i-- > 0;) {
      const bool is_cast = cast != casts_.end() && cast->second.first == i;
      tasks_.push_back(is_cast
                           ? Task{Action::dtype, static_cast<std::uint32_t>(cast->second.second)}
                           : Task{Action::begin, operands[i]});
    }
  }

  void begin_edit(NodeId edit) {
    const Kind kind = graph_.kind(edit);
    const auto operands = graph_.operands(edit);
    const std::size_t step = kind == Kind::set_items ? 2 : 1;
    if (kind != Kind::set_state) out_.opcodes("(");
    tasks_.push_back({Action::end, edit});
    for (std::size_t past = operands.size(); past > step; past -= step) {
      const auto id = static_cast<std::uint32_t>(graph_.first_operand_id(edit) + past - step);
      if (selection_.dropped_operands.contains(id)) continue;
      for (std::size_t i = 1; i <= step; ++i) tasks_.push_back({Action::begin, operands[past - i]});
    }
  }

  void end(NodeId node) {
    switch (graph_.kind(node)) {
      case Kind::tuple: out_.opcodes("t"); break;
      case Kind::frozen_set: out_.opcodes("\x91"); break;
      case Kind::call: out_.opcodes("R"); break;
      case Kind::new_object:
        out_.opcodes(graph_.operands(node).size() > 2 ? "\x92" : "\x81");
        break;
      case Kind::instance: out_.opcodes("o"); break;
      case Kind::append: out_.opcodes("e"); break;
      case Kind::add: out_.opcodes("\x90"); break;
      case Kind::set_items: out_.opcodes("u"); break;
      case Kind::set_state: out_.opcodes("b"); break;
      default: corrupt("a persistent id does not name a storage");
    }
    if (memo_[node] == kNone) return made(node);
    out_.opcodes("0");  // It was made meanwhile, by way of a cycle.
    out_.recall(memo_[node]);
  }

  void made(NodeId node) {
    if (!pickle::is_edit(graph_.kind(node))) memo_[node] = out_.remember();
    if (graph_.next_edit(node) != kNone) tasks_.push_back({Action::begin, graph_.next_edit(node)});
  }

  std::uint32_t block_of(std::uint32_t reference) const {
    return layout_.of_reference.at(selection_.position_of(reference));
  }

  // Two of torch's calls repeat the tensor's dtype among their arguments.
  void note_cast(NodeId node) {
    const auto rebuild = rebuild_at(graph_, node);
    const auto value = rebuild ? tensor_at(manifest_, node) : std::nullopt;
    if (!value || value->dense == kNone || manifest_.tensors[value->dense].reference == kNone)
      return;
    const Block& block = layout_.blocks[block_of(manifest_.tensors[value->dense].reference)];
    const bool is_v3 = rebuild->function == "tensor_v3";
    if (!block.is_cast() || !(is_v3 || rebuild->function == "device_tensor_from_cpu_tensor"))
      return;
    const NodeId arguments =
        rebuild->wrapped ? graph_.arguments(node)[2] : graph_.operands(node)[1];
    casts_[arguments] = {is_v3 ? 6 : 1, block.dtype};
  }

  void write_dtype(DType dtype) { out_.global({"torch", to_string(dtype)}); }

  void write_whole_storage(std::uint32_t id) {
    const Reference& reference = manifest_.references[id];
    if (reference.offset_bytes != 0 ||
        (reference.users == 0 &&
         reference.size_bytes != manifest_.storage_of(id).extent.size_bytes)) {
      fail(ErrorKind::unsupported, "{}: torch's zip format has no slices of storages",
           describe_storage(manifest_, reference.storage));
    }
    write_storage(id);
  }

  void write_storage(std::uint32_t id) {
    const Reference& reference = manifest_.references[id];
    const Block& block = layout_.blocks[block_of(id)];
    const DType dtype = block.is_cast() ? block.dtype : reference.dtype;
    const bool is_viewed_otherwise =
        reference.mixed_dtypes ||
        (reference.users != 0 && manifest_.tensors[reference.first_user].dtype != reference.dtype);
    const bool is_typed =
        !traits(dtype).storage_class.empty() && (block.is_cast() || !is_viewed_otherwise);
    out_.opcodes("(");
    out_.string("storage");
    out_.global(is_typed ? pickle::GlobalName{"torch", traits(dtype).storage_class}
                         : pickle::GlobalName{"torch.storage", "UntypedStorage"});
    out_.string(std::to_string(block_of(id)));
    out_.string(tag_of(reference));
    out_.integer(
        static_cast<std::int64_t>(block.buffer_bytes() / (is_typed ? element_bytes(dtype) : 1)));
    out_.opcodes("tQ");
  }

  // The manifest has the device of a tensor without storage, where its pickle has the CPU.
  std::string tag_of(const Reference& reference) const {
    if (graph_.kind(reference.node) == Kind::persistent) {
      const auto id = graph_.tuple_items(graph_.operands(reference.node)[0]);
      if (id.size() > 3) return key_at(graph_, id[3], "a storage's device");
    }
    return manifest_.locations[manifest_.storages[reference.storage].location];
  }

  void write_leaf(const Dense& dense) {
    const Block& block = layout_.blocks[block_of(dense.reference)];
    const Reference& reference = manifest_.references[dense.reference];
    const DType dtype = block.is_cast() ? block.dtype : dense.dtype;
    const bool is_v2 = !traits(dtype).storage_class.empty() &&
                       (block.is_cast() || (!reference.mixed_dtypes && dtype == reference.dtype));
    out_.global({"torch._utils", is_v2 ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3"});
    out_.opcodes("(");
    write_storage(dense.reference);
    out_.integer(static_cast<std::int64_t>(dense.offset +
                                           (reference.offset_bytes / element_bytes(dense.dtype))));
    out_.integers(manifest_.shape(dense));
    out_.integers(manifest_.strides(dense));
    out_.opcodes(dense.requires_grad ? "\x88" : "\x89");
    out_.global({"collections", "OrderedDict"});
    out_.opcodes(")R");
    if (!is_v2) write_dtype(dtype);
    out_.opcodes("tR");
  }

  const Manifest& manifest_;
  const pickle::Graph& graph_;
  const Selection& selection_;
  const Layout& layout_;
  pickle::Emitter out_;
  std::vector<std::uint32_t> memo_;  // By node.
  std::vector<Task> tasks_;
  std::unordered_map<NodeId, std::pair<std::size_t, DType>> casts_;  // By a tuple of arguments.
};

}  // namespace

std::string write_torch_pickle(const Manifest& manifest, const PickleRoot& root,
                               const Selection& selection, const Layout& layout) {
  return TorchPickleWriter(manifest, selection, layout).run(root);
}

}  // namespace tensorlift
