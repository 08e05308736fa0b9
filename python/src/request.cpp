#include "request.h"

#include <algorithm>
#include <set>

#include "manifest/index.h"

namespace tensorlift::python {
namespace {

Request request_root(const OpenCheckpoint& checkpoint, const std::optional<List<nb::str>>& keys) {
  const Manifest& manifest = *checkpoint.manifest;
  const auto names = keys ? from_strs(*keys) : std::vector<std::string>();
  return {
      checkpoint.manifest,
      stage(manifest, [&] { return keys ? select_keys(manifest, names) : select_all(manifest); }),
      {manifest.root}};
}

Request request_tensors(const OpenCheckpoint& checkpoint, const List<nb::str>& listed) {
  const Manifest& manifest = *checkpoint.manifest;
  const auto names = from_strs(listed);
  return stage(manifest, [&] {
    std::vector<NodeId> nodes;
    nodes.reserve(names.size());
    for (const std::string& name : names) nodes.push_back(manifest.index().tensor(name).node);
    return Request{checkpoint.manifest, select_values(manifest, nodes), nodes};
  });
}

// For these tensors' elements alone. It leaves out those that are not plain.
Request request_plain(const OpenCheckpoint& checkpoint, const List<nb::str>& listed) {
  const Manifest& manifest = *checkpoint.manifest;
  const auto names = from_strs(listed);
  return stage(manifest, [&] {
    Ids of_name;
    Ids selected;
    for (const std::string& name : names) {
      const std::uint32_t id = manifest.index().tensor(name).dense;
      const bool is_plain = id != kNone && manifest.tensors[id].is_plain();
      if (is_plain) selected.push_back(id);
      of_name.push_back(is_plain ? id : kNone);
    }
    return Request{checkpoint.manifest, select_tensors(manifest, selected), {}, of_name};
  });
}

std::vector<std::optional<PlainTensor>> plain_tensors(const Request& request) {
  std::vector<std::optional<PlainTensor>> tensors;
  for (const std::uint32_t id : request.plain) {
    auto& tensor = tensors.emplace_back();
    if (id != kNone) tensor.emplace(*request.manifest, request.manifest->tensors[id]);
  }
  return tensors;
}

struct NamedGlobal {
  nb::str module;
  nb::str name;
};

List<NamedGlobal> list_globals(const Request& request) {
  std::set<pickle::GlobalName> names;
  for (const NodeId node : request.selection.nodes) {
    if (const auto name = request.manifest->graph.as_global(node)) names.insert(*name);
  }
  List<NamedGlobal> listed;
  for (const auto& name : names) listed.append(NamedGlobal{to_str(name.module), to_str(name.name)});
  return listed;
}

List<nb::str> meta_names(const Request& request) {
  const Manifest& manifest = *request.manifest;
  const auto is_meta = [&](std::uint32_t id) { return manifest.tensors[id].reference == kNone; };
  List<nb::str> names;
  if (std::ranges::none_of(request.selection.tensors, is_meta)) return names;
  for (const Entry& entry : manifest.index().entries) {
    if (std::ranges::binary_search(request.selection.tensors, entry.dense) &&
        is_meta(entry.dense)) {
      names.append(quote(entry.name));
    }
  }
  return names;
}

List<nb::str> place(Request& request, const MapLocation& rules,
                    const Dict<nb::str, nb::str>& by_name, bool bookkeeping_on_cpu) {
  DeviceMap device_map;
  for (const auto [name, device] : by_name) {
    device_map.emplace_back(from_str(name), from_str(device));
  }
  request.destinations = stage(*request.manifest, [&] {
    return choose_destinations(*request.manifest, request.selection, rules, device_map,
                               bookkeeping_on_cpu);
  });
  return to_strs(request.destinations.devices);
}

}  // namespace

void bind_request(nb::module_& module) {
  nb::class_<NamedGlobal>(module, "Global")
      .def_ro("module", &NamedGlobal::module)
      .def_ro("name", &NamedGlobal::name);

  using Plain = const PlainTensor&;
  nb::class_<PlainTensor>(module, "PlainTensor", "A view of a storage, in elements.")
      .def_prop_ro("reference", [](Plain self) { return self.dense.reference; })
      .def_prop_ro(
          "dtype", [](Plain self) { return to_record(self.dense.dtype); }, nb::rv_policy::reference)
      .def_prop_ro("offset", [](Plain self) { return self.dense.offset; })
      .def_ro("shape", &PlainTensor::shape)
      .def_ro("strides", &PlainTensor::strides)
      .def_prop_ro("requires_grad", [](Plain self) { return self.dense.requires_grad; });

  nb::class_<Request> request(module, "Request");
  request.def_static("root", &request_root, "checkpoint"_a, "keys"_a.none())
      .def_static("tensors", &request_tensors, "checkpoint"_a, "names"_a)
      .def_static("plain", &request_plain, "checkpoint"_a, "names"_a)
      .def("plain_tensors", &plain_tensors, "For each name of `plain`. None if it is not plain.")
      .def("globals", &list_globals)
      .def("meta_names", &meta_names)
      .def("place", &place, "rules"_a, "device_map"_a, "bookkeeping_on_cpu"_a,
           "Returns the names of the destinations.")
      .def("build", &build, "builder"_a, "finished"_a);
  bind_blocks(module, request);
}

}  // namespace tensorlift::python
