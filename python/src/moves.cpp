// Moving tensors that are not in a checkpoint: out to files and memory, and back.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "api/save.h"
#include "bindings.h"
#include "source/cursor.h"

namespace tensorlift::python {
namespace {

// Each is (subject, device, handle, size_bytes, destination).
std::vector<Outflow> to_flows(const nb::list& listed) {
  std::vector<Outflow> flows;
  for (const nb::handle flow : listed) {
    flows.push_back(
        {from_str(flow[0]), nb::cast<Device*>(flow[1]),
         Buffer{nb::cast<std::uint64_t>(flow[2]), nb::cast<std::uint64_t>(flow[3]), nullptr},
         nb::cast<std::uint64_t>(flow[4])});
  }
  return flows;
}

// It starts with (name, dtype, shape).
Array to_array(nb::handle fields) {
  return {from_str(fields[0]), static_cast<DType>(nb::cast<int>(fields[1])),
          nb::cast<std::vector<std::int64_t>>(fields[2])};
}

// Each is (name, dtype, shape, in_file, offset or address). The caller keeps the memory alive.
OpenCheckpoint open_arrays(const nb::list& arrays, std::optional<int> descriptor, nb::handle name) {
  const auto manifest = std::make_shared<Manifest>();
  manifest->name = from_str(name);
  manifest->format = Format::safetensors;
  auto& sources = manifest->sources;
  if (descriptor) sources.push_back(open_descriptor(*descriptor, 0, manifest->name));
  std::vector<NodeId> items;
  for (const nb::handle fields : arrays) {
    const Array array = to_array(fields);
    const auto where = nb::cast<std::uint64_t>(fields[4]);
    const bool in_file = nb::cast<bool>(fields[3]);
    if (!in_file) {
      const std::span bytes(reinterpret_cast<const std::byte*>(where), array.size_bytes());
      sources.push_back(open_memory(bytes, manifest->name));
    }
    const Extent extent = Extent::plain(in_file ? *sources.at(0) : *sources.back(),
                                        in_file ? where : 0, array.size_bytes());
    require_range(*extent.source, extent.file_offset, extent.size_bytes, "a tensor");
    items.push_back(manifest->graph.add_text(pickle::Kind::string, array.name));
    items.push_back(add_array(*manifest, array, extent));
  }
  set_root_dict(*manifest, items);
  return {manifest};
}

void drain_flows(const nb::list& listed, const OutputFile* file, std::uint64_t host_budget,
                 nb::handle progress) {
  const std::vector<Outflow> flows = to_flows(listed);
  without_gil([&] { drain(flows, file, transfer_options(host_budget, false, progress)); });
}

void write_zip(OutputFile& file, const nb::bytes& pickle, const nb::list& listed,
               std::uint64_t host_budget, nb::handle progress) {
  std::vector<Outflow> flows = to_flows(listed);
  const std::string_view bytes(pickle.c_str(), pickle.size());
  without_gil([&] { save_zip(file, bytes, flows, transfer_options(host_budget, true, progress)); });
}

void write_safetensors(OutputFile& file, const nb::list& described,
                       const std::map<std::string, std::string>& metadata, const nb::list& listed,
                       std::uint64_t host_budget, nb::handle progress) {
  std::vector<Outflow> flows = to_flows(listed);
  std::vector<Array> arrays;
  for (const nb::handle fields : described) arrays.push_back(to_array(fields));
  without_gil([&] {
    save_safetensors(file, arrays, metadata, flows, transfer_options(host_budget, false, progress));
  });
}

}  // namespace

void bind_moves(nb::module_& module) {
  nb::class_<OutputFile>(module, "OutputFile")
      .def("write_zip", &write_zip)
      .def("write_safetensors", &write_safetensors);
  module.def("replace_file", &replace_file);
  module.def("write_descriptor", [](int descriptor, nb::handle name) {
    return write_descriptor(descriptor, from_str(name));
  });
  module.def("drain", &drain_flows, nb::arg("flows"), nb::arg("file").none(),
             nb::arg("host_budget"), nb::arg("progress"));
  module.def("open_arrays", &open_arrays, nb::arg("arrays"), nb::arg("descriptor").none(),
             nb::arg("name"));
}

}  // namespace tensorlift::python
