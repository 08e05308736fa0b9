// Moving tensors that are not in a checkpoint: out to files and memory, and back.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/unique_ptr.h>

#include "api/output_checkpoint.h"
#include "api/save.h"
#include "bindings.h"
#include "formats/sharded/index_file.h"
#include "platform/path.h"
#include "source/cursor.h"

namespace tensorlift::python {
namespace {

// Python's CopyOut, which holds all that the engine's one only points to.
struct OwningCopyOut {
  CopyOut copy;
  std::shared_ptr<Device> device;
  nb::object owner;
};

// An array in memory that the caller keeps alive; or, with an offset, in a file.
struct HostArray {
  Array array;
  std::uintptr_t address;
  std::optional<std::uint64_t> file_offset;
};

std::vector<CopyOut> borrow_copies(const List<OwningCopyOut>& listed) {
  std::vector<CopyOut> copies;
  for (const nb::handle each : listed) copies.push_back(nb::cast<const OwningCopyOut&>(each).copy);
  return copies;
}

OpenCheckpoint open_arrays(const std::vector<HostArray>& arrays, std::optional<int> descriptor,
                           const nb::str& name) {
  const auto manifest = std::make_shared<Manifest>();
  manifest->name = from_str(name);
  manifest->format = Format::safetensors;
  auto& sources = manifest->sources;
  if (descriptor) sources.push_back(open_descriptor(*descriptor, 0, manifest->name));
  std::vector<NodeId> items;
  for (const auto& [array, address, file_offset] : arrays) {
    if (!file_offset) {
      const std::span bytes(reinterpret_cast<const std::byte*>(address), array.size_bytes());
      sources.push_back(open_memory(bytes, manifest->name));
    }
    const Extent extent = Extent::plain(file_offset ? *sources.at(0) : *sources.back(),
                                        file_offset.value_or(0), array.size_bytes());
    require_range(*extent.source, extent.file_offset, extent.size_bytes, "a tensor");
    items.push_back(manifest->graph.add_text(pickle::Kind::string, array.name));
    items.push_back(add_array(*manifest, array, extent));
  }
  set_root_dict(*manifest, items);
  return {manifest};
}

void run_copies(const List<OwningCopyOut>& listed, const OutputFile* file,
                std::uint64_t host_budget, const Progress& progress) {
  const std::vector<CopyOut> copies = borrow_copies(listed);
  without_gil([&] { copy_out(copies, file, transfer_options(host_budget, false, progress)); });
}

void write_zip(OutputFile& file, const nb::bytes& pickle, const List<OwningCopyOut>& listed,
               std::uint64_t host_budget, const Progress& progress, bool commits) {
  std::vector<CopyOut> copies = borrow_copies(listed);
  const std::string_view bytes(pickle.c_str(), pickle.size());
  without_gil([&] {
    save_zip(file, bytes, copies, transfer_options(host_budget, true, progress));
    if (commits) file.commit();
  });
}

void write_safetensors(OutputFile& file, const std::vector<Array>& arrays,
                       const std::map<std::string, std::string>& metadata,
                       const List<OwningCopyOut>& listed, std::uint64_t host_budget,
                       const Progress& progress, bool commits) {
  std::vector<CopyOut> copies = borrow_copies(listed);
  without_gil([&] {
    save_safetensors(file, arrays, metadata, copies,
                     transfer_options(host_budget, false, progress));
    if (commits) file.commit();
  });
}

OwningCopyOut copy_in_pieces(const nb::str& label, std::uint64_t size_bytes,
                             const Function<std::pair<std::uintptr_t, std::size_t>()>& next_piece) {
  const auto next = [function = nb::handle(next_piece)] {
    const auto [address, size] =
        with_gil([&] { return nb::cast<std::pair<std::uintptr_t, std::size_t>>(function()); });
    return std::span(reinterpret_cast<const std::byte*>(address), size);
  };
  return {{from_str(label), nullptr, {0, size_bytes, nullptr}, 0, next}, nullptr, next_piece};
}

void commit_shards(OutputCheckpoint& checkpoint, const std::vector<std::vector<std::string>>& names,
                   std::uint64_t total_bytes) {
  const std::vector<std::filesystem::path> files = checkpoint.files();
  IndexFile index;
  for (std::size_t i = 0; i < names.size(); ++i) {
    for (const std::string& name : names[i])
      index.weight_map.emplace_back(name, path_text(files.at(i).filename()));
  }
  without_gil(
      [&] { checkpoint.commit(names.size() > 1 ? index_text(index, total_bytes) : "", false); });
}

void bind_descriptions(nb::module_& module) {
  nb::class_<Array>(module, "ArraySpec", "A contiguous tensor.")
      .def(
          "__init__",
          [](Array* self, const nb::str& name, const DTypeTraits& dtype,
             std::vector<std::int64_t> shape) {
            new (self) Array{from_str(name), dtype.dtype, std::move(shape)};
          },
          "name"_a, "dtype"_a, "shape"_a);
  nb::class_<HostArray>(module, "HostArray", "With a `file_offset`, it is read from the file.")
      .def(nb::init<Array, std::uintptr_t, std::optional<std::uint64_t>>(), "spec"_a, "address"_a,
           "file_offset"_a.none());
  nb::class_<OwningCopyOut>(module, "CopyOut", "`owner` is kept alive, for the handle's sake.")
      .def(
          "__init__",
          [](OwningCopyOut* self, const nb::str& label, const std::shared_ptr<Device>& device,
             std::uint64_t handle, std::uint64_t size_bytes, std::uint64_t destination,
             nb::object owner) {
            new (self) OwningCopyOut{
                {from_str(label), device.get(), {handle, size_bytes, nullptr}, destination},
                device,
                std::move(owner)};
          },
          "label"_a, "device"_a, "handle"_a, "size_bytes"_a, "destination"_a, "owner"_a)
      .def_static("in_pieces", &copy_in_pieces, "label"_a, "size_bytes"_a, "next_piece"_a,
                  "For a save. `next_piece()` gives the address and size of the next bytes.");
}

}  // namespace

void bind_moves(nb::module_& module) {
  bind_descriptions(module);
  nb::class_<OutputFile>(module, "OutputFile")
      .def("write_zip", &write_zip, "pickle"_a, "copies"_a, "host_budget"_a, "progress"_a,
           "commits"_a = true)
      .def("write_safetensors", &write_safetensors, "arrays"_a, "metadata"_a, "copies"_a,
           "host_budget"_a, "progress"_a, "commits"_a = true);
  nb::class_<OutputCheckpoint>(module, "ShardedOutput", "Its shards are written without a commit.")
      .def(nb::init<std::filesystem::path, std::size_t>(), "path"_a, "shard_count"_a)
      .def("refuse_to_break_links", &OutputCheckpoint::refuse_to_break_links)
      .def("add_shard", &OutputCheckpoint::add_shard, nb::rv_policy::reference_internal)
      .def("commit", &commit_shards, "names"_a, "total_bytes"_a,
           "`names` are those in each shard.");
  module.def(
      "replace_file", [](const std::filesystem::path& path) { return replace_file(path); },
      "path"_a);
  module.def(
      "write_descriptor",
      [](int descriptor, const nb::str& name) {
        return write_descriptor(descriptor, from_str(name));
      },
      "descriptor"_a, "name"_a);
  module.def("copy_out", &run_copies, "copies"_a, "file"_a.none(), "host_budget"_a, "progress"_a);
  module.def("open_arrays", &open_arrays, "arrays"_a, "descriptor"_a.none(), "name"_a);
}

}  // namespace tensorlift::python
