#include "formats/dcp/metadata.h"

#include <fmt/ranges.h>

#include <set>

#include "base/limits.h"
#include "formats/fields.h"
#include "formats/torch_pickle.h"
#include "pickle/reader.h"

namespace tensorlift::dcp {
namespace {

DType dtype_in(const pickle::Graph& graph, Fields& fields, NodeId properties) {
  const std::vector<pickle::Item> state = fields.items(graph.state(properties));
  const bool is_tuple = !state.empty() && state[0].key == kNone;  // Older ones are a dict.
  const auto name = graph.as_global(is_tuple ? state[0].value : fields.get(properties, "dtype"));
  if (!name || name->module != "torch") corrupt("its dtype is not a dtype");
  const auto dtype = parse_dtype(name->name);
  if (!dtype) fail(ErrorKind::unsupported, "the dtype {} is unknown", quote(name->name));
  return *dtype;
}

void add_description(Value& value, bool is_new, const pickle::Graph& graph, Fields& fields,
                     NodeId node) {
  const auto kind = graph.callee(node);
  if (!kind) corrupt("its description is malformed");
  std::optional<DType> dtype;
  Dimensions shape;
  if (kind->name != "BytesStorageMetadata") {
    dtype = dtype_in(graph, fields, fields.get(node, "properties"));
    shape = fields.dimensions(fields.get(node, "size"));
  }
  if (!is_new && (dtype != value.dtype || shape != value.shape)) {
    corrupt("the ranks disagree on its dtype or its shape, {} or {}", value.shape, shape);
  }
  value.dtype = dtype;
  value.shape = std::move(shape);
  for (const pickle::Item& item : fields.items(fields.find(node, "chunks"))) {
    Chunk chunk{fields.dimensions(fields.get(item.value, "offsets")),
                fields.dimensions(fields.get(item.value, "sizes"))};
    if (!value.places.contains(chunk.offsets)) value.chunks.push_back(std::move(chunk));
    if (value.chunks.size() > limits::kChunks) {
      fail(ErrorKind::limit, "it is over the limit of {} chunks", limits::kChunks);
    }
  }
}

std::vector<Step> path_in(const pickle::Graph& graph, Fields& fields, NodeId node) {
  std::vector<Step> path;
  for (const pickle::Item& item : fields.items(node)) {
    if (graph.as_integer(item.value)) {
      path.emplace_back(count_at(graph, item.value, "an index"));
    } else {
      path.emplace_back(fields.text(item.value));
    }
  }
  if (path.size() > limits::kTupleDepth) {
    fail(ErrorKind::limit, "a value is over the limit of {} levels", limits::kTupleDepth);
  }
  return path;
}

Place place_in(Fields& fields, NodeId node) {
  const std::vector<pickle::Item> transforms =
      fields.items(fields.find(node, "transform_descriptors"));
  if (!transforms.empty()) {
    fail(ErrorKind::unsupported,
         "its data went through the extension {}, which cannot be undone here; load it with torch, "
         "and save it without",
         quote(fields.text(transforms[0].value)));
  }
  return {fields.text(fields.get(node, "relative_path")), fields.count(node, "offset"),
          fields.count(node, "length")};
}

}  // namespace

void Metadata::add(const Source& file) {
  if (file.size() > limits::kPickleBytes) {
    fail(ErrorKind::limit, "it is over the limit of {} bytes", limits::kPickleBytes);
  }
  pickle::Graph graph;
  const std::string bytes = read_range(file, 0, file.size(), "the metadata");
  Cursor cursor(bytes, "the metadata");
  const NodeId root = pickle::read(cursor, graph);
  Fields fields(graph);
  for (const pickle::Item& item : fields.items(fields.get(root, "state_dict_metadata"))) {
    const std::string name = fields.text(item.key);
    Value*& value = by_name_[name];
    const bool is_new = value == nullptr;
    if (is_new) value = &values.emplace_back(Value{name});
    try {
      add_description(*value, is_new, graph, fields, item.value);
    } catch (const Error& error) {
      throw error.about("tensor " + quote(name));
    }
  }
  for (const pickle::Item& item : fields.items(fields.find(root, "planner_data"))) {
    const auto value = by_name_.find(fields.text(item.key));
    if (value != by_name_.end()) value->second->path = path_in(graph, fields, item.value);
  }
  for (const pickle::Item& item : fields.items(fields.get(root, "storage_data"))) {
    const auto value = by_name_.find(fields.text(fields.get(item.key, "fqn")));
    if (value == by_name_.end()) continue;
    const NodeId offsets = fields.find(item.key, "offset");
    value->second->places.try_emplace(offsets == kNone ? Dimensions() : fields.dimensions(offsets),
                                      place_in(fields, item.value));
  }
}

}  // namespace tensorlift::dcp
