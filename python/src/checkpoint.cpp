// Opening checkpoints from what Python has, and listing them.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "formats/index.h"
#include "formats/open.h"
#include "slicing/slices.h"

namespace tensorlift::python {
namespace {

// Calls `read(offset, size)`, which returns exactly that many bytes. The checkpoint that holds
// this source is destroyed with the GIL held.
class CallbackSource final : public Source {
 public:
  CallbackSource(nb::object read, std::uint64_t size_bytes, std::string name)
      : Source(std::move(name)), read_(std::move(read)), size_bytes_(size_bytes) {}

  std::uint64_t size() const override { return size_bytes_; }

  bool is_sequential() const override { return true; }

  void read_at(std::uint64_t offset, std::span<std::byte> out) const override {
    constexpr std::size_t kStepBytes = std::size_t{64} << 10;  // Python allocates each piece.
    with_gil([&] {
      for (std::size_t done = 0; done < out.size(); done += kStepBytes) {
        const std::size_t wanted = std::min(kStepBytes, out.size() - done);
        const auto piece = nb::cast<nb::bytes>(read_(offset + done, wanted));
        if (piece.size() != wanted) {
          corrupt("truncated: the stream ends at byte {} of {}", offset + done + piece.size(),
                  size_bytes_);
        }
        std::memcpy(&out[done], piece.c_str(), wanted);
      }
    });
  }

 private:
  nb::object read_;
  std::uint64_t size_bytes_;
};

// `source` outlives the call, so that a failure cannot destroy it without the GIL.
OpenCheckpoint open_source(const std::shared_ptr<Source>& source, bool verify) {
  return {without_gil([&] { return open_manifest(source, {verify}); })};
}

OpenCheckpoint open_bytes(const nb::bytes& bytes, std::size_t start, nb::handle name, bool verify) {
  const std::string_view all(bytes.c_str(), bytes.size());
  const auto source =
      open_memory(bytes_of(all.substr(std::min(start, all.size()))), from_str(name));
  const auto both = std::make_shared<std::pair<nb::bytes, std::shared_ptr<Source>>>(bytes, source);
  return open_source({both, source.get()}, verify);
}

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

// (name, dtype, shape, storage); the last three are None where a tensor has no such thing.
nb::list list_tensors(const Manifest& manifest) {
  const Index* index = without_gil([&] { return &manifest.index(); });
  nb::list tensors;
  for (const Entry& entry : index->entries) {
    if (!entry.is_tensor || entry.is_part) continue;
    if (entry.dense == kNone) {
      tensors.append(nb::make_tuple(to_str(entry.name), nb::none(), nb::none(), nb::none()));
      continue;
    }
    const Dense& dense = manifest.tensors[entry.dense];
    tensors.append(nb::make_tuple(
        to_str(entry.name), static_cast<int>(dense.dtype), to_tuple(manifest.shape(dense)),
        dense.reference == kNone ? nb::none()
                                 : nb::cast(manifest.references[dense.reference].storage)));
  }
  return tensors;
}

// Each is (name, offset, shape, strides).
OpenCheckpoint open_slices(const OpenCheckpoint& checkpoint, const nb::list& views) {
  using Sizes = std::vector<std::int64_t>;
  std::vector<Slice> slices;
  for (const nb::handle view : views) {
    slices.push_back({from_str(view[0]), nb::cast<std::uint64_t>(view[1]), nb::cast<Sizes>(view[2]),
                      nb::cast<Sizes>(view[3])});
  }
  return {without_gil([&] { return slice_manifest(checkpoint.manifest, slices); })};
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  using Self = const OpenCheckpoint&;
  nb::class_<OpenCheckpoint>(module, "Checkpoint")
      .def_prop_ro("name", [](Self self) { return printable(self.manifest->name); })
      .def_prop_ro("format", [](Self self) { return to_string(self.manifest->format); })
      .def_prop_ro("end_offset", [](Self self) { return self.manifest->end_offset; })
      .def_prop_ro("has_pickle", [](Self self) { return self.manifest->pickle.has_value(); })
      .def("source_names",
           [](Self self) {
             nb::list names;
             for (const auto& source : self.manifest->sources) names.append(to_str(source->name()));
             return names;
           })
      .def("locations",
           [](Self self) {
             nb::list tags;
             for (const std::string& tag : self.manifest->locations) tags.append(to_str(tag));
             return tags;
           })
      .def("metadata",
           [](Self self) {
             nb::dict metadata;
             for (const auto& [key, value] : self.manifest->metadata) {
               metadata[to_str(key)] = to_str(value);
             }
             return metadata;
           })
      .def("tensors", [](Self self) { return list_tensors(*self.manifest); })
      .def("tensor_names",
           [](Self self) {
             nb::list names;
             for (const Entry& entry :
                  without_gil([&] { return &self.manifest->index(); })->entries) {
               if (entry.is_tensor && !entry.is_part) names.append(to_str(entry.name));
             }
             return names;
           })
      .def("slices", &open_slices)
      .def("preserve",
           [](Self self) -> nb::object {
             nb::list guards;
             for (const auto& source : self.manifest->sources) {
               const std::shared_ptr<void> guard = without_gil([&] { return source->preserve(); });
               if (!guard) return nb::none();
               guards.append(Memory{{guard, nullptr}, 0});
             }
             return guards;
           })
      .def("read_pickle",
           [](Self self) {
             const Manifest& manifest = *self.manifest;
             if (!manifest.pickle) fail(ErrorKind::invalid_argument, "there is no one pickle");
             return read_record(manifest, "data.pkl", *manifest.pickle, false);
           })
      .def("read_script_records", [](Self self, bool verify) {
        nb::dict records;
        for (const auto& [name, extent] : self.manifest->script_records) {
          records[to_str(name)] = read_record(*self.manifest, name, extent, verify);
        }
        return records;
      });

  module.def("open_path", [](const std::filesystem::path& path, bool verify) {
    return OpenCheckpoint{without_gil([&] { return open_manifest(path, {verify}); })};
  });
  module.def("open_descriptor",
             [](int descriptor, std::uint64_t start, nb::handle name, bool verify) {
               return open_source(open_descriptor(descriptor, start, from_str(name)), verify);
             });
  module.def("open_bytes", &open_bytes);
  module.def("open_reader", [](nb::object read, std::uint64_t size, nb::handle name, bool verify) {
    return open_source(std::make_shared<CallbackSource>(std::move(read), size, from_str(name)),
                       verify);
  });
}

}  // namespace tensorlift::python
