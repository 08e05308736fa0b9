#include "manifest/rebuild.h"

namespace tensorlift {
namespace {

using pickle::GlobalName;
using pickle::Graph;
using pickle::Kind;

constexpr std::string_view kPrefix = "_rebuild_";

bool is_from_type(const GlobalName& global) {
  return (global.module == "torch._tensor" || global.module == "torch.tensor") &&
         (global.name == "_rebuild_from_type" || global.name == "_rebuild_from_type_v2");
}

std::vector<Part> sparse_parts(std::span<const NodeId> data, const Graph& graph) {
  constexpr Role kRole = Role::sparse_part;
  if (data.size() < 3) return {};
  // COO has the size third; the compressed layouts have their values there.
  if (!rebuild_at(graph, data[2])) return {{"indices", data[0], kRole}, {"values", data[1], kRole}};
  return {{"compressed_indices", data[0], kRole},
          {"plain_indices", data[1], kRole},
          {"values", data[2], kRole}};
}

std::vector<Part> parts_of(const Rebuild& rebuild, const Graph& graph) {
  const auto arguments = rebuild.arguments;
  if (rebuild.function == "sparse_tensor" && arguments.size() == 2) {
    return sparse_parts(graph.tuple_items(arguments[1]), graph);
  }
  if (rebuild.function == "nested_tensor" && arguments.size() == 4) {
    return {{"buffer", arguments[0], Role::value},
            {"sizes", arguments[1], Role::nested_layout},
            {"strides", arguments[2], Role::nested_layout},
            {"offsets", arguments[3], Role::nested_layout}};
  }
  if (rebuild.function == "qtensor" && arguments.size() > 4) {
    if (const auto parameters = graph.tuple_items(arguments[4]); parameters.size() == 4) {
      return {{"scales", parameters[1], Role::quantization_parameter},
              {"zero_points", parameters[2], Role::quantization_parameter}};
    }
  }
  return {};
}

bool wraps_first_argument(const Rebuild& rebuild) {
  return !rebuild.arguments.empty() && (rebuild.function.starts_with("parameter") ||
                                        rebuild.function == "device_tensor_from_cpu_tensor");
}

}  // namespace

std::optional<Rebuild> rebuild_at(const Graph& graph, NodeId node) {
  auto callee = graph.callee(node);
  if (!callee) return std::nullopt;
  Rebuild rebuild{.function = {}, .arguments = graph.arguments(node)};
  if (is_from_type(*callee) && rebuild.arguments.size() == 4) {
    callee = graph.as_global(rebuild.arguments[0]);
    if (!callee) return std::nullopt;
    rebuild = {{}, graph.tuple_items(rebuild.arguments[2]), rebuild.arguments[3], true};
  }
  if (callee->module == "torch._utils" && callee->name.starts_with(kPrefix)) {
    rebuild.function = callee->name.substr(kPrefix.size());
  } else if (*callee == GlobalName{"torch.nn.parameter", "Parameter"}) {
    rebuild.function = "parameter";
  } else {
    return std::nullopt;
  }
  if (rebuild.function == "parameter_with_state" && rebuild.arguments.size() == 4) {
    rebuild.state = rebuild.arguments[3];
  }
  return rebuild;
}

std::optional<TensorValue> tensor_at(const Manifest& manifest, NodeId node) {
  const Graph& graph = manifest.graph;
  if (graph.kind(node) < Kind::call) return std::nullopt;
  TensorValue value;
  // torch writes at most a parameter around a device's tensor around a dense one.
  for (int depth = 0; depth < 4; ++depth) {
    node = manifest.resolve_alias(node);
    value.node = node;
    value.dense = manifest.dense_at(node);
    const auto rebuild = rebuild_at(graph, node);
    if (!rebuild) {
      if (depth == 0 && value.dense == kNone) return std::nullopt;
      break;
    }
    if (value.state == kNone) value.state = rebuild->state;
    if (!wraps_first_argument(*rebuild)) {
      value.parts = parts_of(*rebuild, graph);
      break;
    }
    node = rebuild->arguments[0];
  }
  return value;
}

}  // namespace tensorlift
