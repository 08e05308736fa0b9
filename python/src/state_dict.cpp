// What a checkpoint holds of a state dict besides its tensors.
#include <unordered_map>

#include "manifest/pickled_modules.h"
#include "request.h"

namespace tensorlift::python {
namespace {

struct ListedValue {
  nb::str name;
  bool holds_tensors;
  bool is_dict;
};

List<nb::str> outside_names(const OpenCheckpoint& checkpoint) {
  const Manifest& manifest = *checkpoint.manifest;
  const std::vector<bool> outside = stage(manifest, [&] { return outside_state_dicts(manifest); });
  List<nb::str> names;
  for (std::size_t i = 0; i < outside.size(); ++i) {
    const Entry& entry = manifest.index().entries[i];
    if (outside[i] && entry.is_tensor) names.append(to_str(entry.name));
  }
  return names;
}

List<ListedValue> list_values(const OpenCheckpoint& checkpoint) {
  const Manifest& manifest = *checkpoint.manifest;
  const auto& entries = stage(manifest, [&] { return &manifest.index(); })->entries;
  std::vector<bool> holds_tensors(entries.size());
  for (std::size_t i = entries.size(); i-- > 0;) {
    if ((holds_tensors[i] || entries[i].is_tensor) && entries[i].parent != kNone) {
      holds_tensors[entries[i].parent] = true;
    }
  }
  List<ListedValue> values;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = entries[i];
    if (!entry.is_tensor && entry.parent != kNone && entries[entry.parent].is_prunable) {
      values.append(ListedValue{to_str(entry.name), holds_tensors[i], entry.is_prunable});
    }
  }
  return values;
}

Request request_values(const OpenCheckpoint& checkpoint, const List<nb::str>& listed) {
  const Manifest& manifest = *checkpoint.manifest;
  const auto names = from_strs(listed);
  return stage(manifest, [&] {
    std::unordered_map<std::string_view, NodeId> by_name;
    for (const Entry& entry : manifest.index().entries) by_name.try_emplace(entry.name, entry.node);
    std::vector<NodeId> nodes;
    nodes.reserve(names.size());
    for (const std::string& name : names) {
      const auto found = by_name.find(name);
      if (found == by_name.end()) fail(ErrorKind::invalid_argument, "no value is {}", quote(name));
      nodes.push_back(found->second);
    }
    return Request{checkpoint.manifest, select_values(manifest, nodes), nodes};
  });
}

}  // namespace

void bind_state_dict(nb::module_& module) {
  nb::class_<ListedValue>(module, "ValueInfo")
      .def_ro("name", &ListedValue::name)
      .def_ro("holds_tensors", &ListedValue::holds_tensors)
      .def_ro("is_dict", &ListedValue::is_dict);
  module.def("list_values", &list_values, "checkpoint"_a,
             "The items and attributes of its dicts that are not tensors.");
  module.def("request_values", &request_values, "checkpoint"_a, "names"_a);
  module.def(
      "outside_state_dicts", &outside_names, "checkpoint"_a,
      "The tensors inside modules, or inside other tensors, that are no keys of a state dict.");
}

}  // namespace tensorlift::python
