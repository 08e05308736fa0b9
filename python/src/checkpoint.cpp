// What an open checkpoint holds.
#include <algorithm>

#include "api/snapshot.h"
#include "bindings.h"
#include "formats/safetensors/writer.h"
#include "manifest/index.h"
#include "slicing/slices.h"
#include "source/file_source.h"

namespace tensorlift::python {
namespace {

nb::bytes read_record(const Manifest& manifest, std::string_view name, const Extent& extent,
                      bool verify) {
  return to_bytes(without_gil([&] {
    try {
      return read_extent(extent, verify);
    } catch (const Error& error) {
      throw error.about("record " + quote(name)).in_file(manifest.name);
    }
  }));
}

// The optional fields are empty where a tensor has no such thing.
struct ListedTensor {
  nb::str name;
  std::optional<const DTypeTraits*> dtype{};
  std::optional<Sizes> shape{};
  std::optional<std::uint32_t> storage{};
  std::optional<std::uint64_t> storage_offset{};
  bool keeps_dtype = false;
  std::optional<std::string_view> stored_type{};
};

std::vector<ListedTensor> list_tensors(const OpenCheckpoint& checkpoint) {
  const Manifest& manifest = *checkpoint.manifest;
  std::vector<ListedTensor> tensors;
  for (const Entry& entry : without_gil([&] { return &manifest.index(); })->entries) {
    if (!entry.is_tensor || entry.is_part) continue;
    ListedTensor& tensor = tensors.emplace_back(ListedTensor{to_str(entry.name)});
    if (entry.dense == kNone) continue;
    const Dense& dense = manifest.tensors[entry.dense];
    tensor.dtype = to_record(dense.dtype);
    tensor.shape = to_tuple(manifest.shape(dense));
    tensor.keeps_dtype = manifest.keeps_dtype(entry.dense);
    if (dense.reference == kNone) continue;
    const std::uint32_t storage = manifest.references[dense.reference].storage;
    tensor.storage = storage;
    if (storage < manifest.stored_types.size()) tensor.stored_type = manifest.stored_types[storage];
    tensor.storage_offset = manifest.storages[storage].extent.file_offset;
  }
  return tensors;
}

void bind_listings(nb::module_& module) {
  nb::class_<ListedTensor>(module, "TensorInfo", "A field is None where it does not apply.")
      .def_ro("name", &ListedTensor::name)
      .def_ro("dtype", &ListedTensor::dtype, nb::rv_policy::reference)
      .def_ro("shape", &ListedTensor::shape)
      .def_ro("storage", &ListedTensor::storage, "Equal for tensors that share one.")
      .def_ro("storage_offset", &ListedTensor::storage_offset, "In bytes, in its file.")
      .def_ro("stored_type", &ListedTensor::stored_type, "In a GGUF file, such as Q4_K.")
      .def_ro("keeps_dtype", &ListedTensor::keeps_dtype,
              "Whether `dtype=` leaves this dense tensor alone.");
  module.def(
      "header_shape",
      [](const DTypeTraits& dtype, const std::vector<std::int64_t>& shape) {
        return header_shape(dtype.dtype, shape);
      },
      "dtype"_a, "shape"_a, "The shape as a safetensors header gives it.");

  using Numbers = std::vector<std::int64_t>;
  nb::class_<Slice>(module, "Slice", "A view of the storage of the tensor `name`, in elements.")
      .def(
          "__init__",
          [](Slice* self, const nb::str& name, std::uint64_t offset, Numbers shape,
             Numbers strides) {
            new (self) Slice{from_str(name), offset, std::move(shape), std::move(strides)};
          },
          "name"_a, "offset"_a, "shape"_a, "strides"_a)
      .def_prop_ro("name", [](const Slice& self) { return to_str(self.name); })
      .def_ro("offset", &Slice::offset)
      .def_prop_ro("shape", [](const Slice& self) { return to_tuple(self.shape); })
      .def_prop_ro("strides", [](const Slice& self) { return to_tuple(self.strides); });
}

OpenCheckpoint open_slices(const OpenCheckpoint& checkpoint, const std::vector<Slice>& slices) {
  return {without_gil([&] { return slice_manifest(checkpoint.manifest, slices); })};
}

OpenCheckpoint take_snapshot(const OpenCheckpoint& checkpoint, const List<nb::str>& listed,
                             std::uint64_t host_budget) {
  const std::vector<std::string> names = from_strs(listed);
  const TransferOptions options = transfer_options(host_budget, true, {});
  return {without_gil([&] { return snapshot_manifest(*checkpoint.manifest, names, options); })};
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  bind_listings(module);
  using Self = const OpenCheckpoint&;
  nb::class_<OpenCheckpoint>(module, "Checkpoint")
      .def_prop_ro("name", [](Self self) { return printable(self.manifest->name); })
      .def_prop_ro("format", [](Self self) { return to_string(self.manifest->format); })
      .def_prop_ro("end_offset", [](Self self) { return self.manifest->end_offset; })
      .def_prop_ro("has_pickle", [](Self self) { return self.manifest->pickle.has_value(); })
      .def("source_names",
           [](Self self) {
             List<nb::str> names;
             for (const auto& source : self.manifest->sources) names.append(to_str(source->name()));
             return names;
           })
      .def("locations", [](Self self) { return to_strs(self.manifest->locations); })
      .def("metadata",
           [](Self self) -> std::optional<Dict<nb::str, nb::str>> {
             if (!self.manifest->has_metadata) return std::nullopt;
             Dict<nb::str, nb::str> metadata;
             for (const auto& [key, value] : self.manifest->metadata) {
               metadata[to_str(key)] = to_str(value);
             }
             return metadata;
           })
      .def(
          "json_metadata",
          [](Self self) {
            return to_strs(
                {self.manifest->json_metadata.begin(), self.manifest->json_metadata.end()});
          },
          "The keys of the metadata whose values stand as JSON.")
      .def("tensors", &list_tensors)
      .def("tensor_names",
           [](Self self) {
             List<nb::str> names;
             for (const Entry& entry :
                  without_gil([&] { return &self.manifest->index(); })->entries) {
               if (entry.is_tensor && !entry.is_part) names.append(to_str(entry.name));
             }
             return names;
           })
      .def("slices", &open_slices, "slices"_a)
      .def("snapshot", &take_snapshot, "names"_a, "host_budget"_a,
           "Those of the tensors that can be kept: a verified load gives today's bytes, or raises.")
      .def("preserve",
           [](Self self) -> std::optional<std::vector<Memory>> {
             std::vector<Memory> guards;
             for (const auto& source : self.manifest->sources) {
               const std::shared_ptr<void> guard = without_gil([&] { return source->preserve(); });
               if (!guard) return std::nullopt;
               guards.push_back({{guard, nullptr}, 0});
             }
             return guards;
           })
      .def("has_changed",
           [](Self self) {
             return std::ranges::any_of(self.manifest->sources, [](const auto& source) {
               const auto* file = dynamic_cast<const FileSource*>(source.get());
               return file != nullptr && file->has_changed();
             });
           })
      .def("read_pickle",
           [](Self self) {
             const Manifest& manifest = *self.manifest;
             if (!manifest.pickle) fail(ErrorKind::invalid_argument, "there is no one pickle");
             return read_record(manifest, "data.pkl", *manifest.pickle, false);
           })
      .def(
          "read_script_records",
          [](Self self, bool verify) {
            Dict<nb::str, nb::bytes> records;
            for (const auto& [name, extent] : self.manifest->script_records) {
              records[to_str(name)] = read_record(*self.manifest, name, extent, verify);
            }
            return records;
          },
          "verify"_a);
}

}  // namespace tensorlift::python
