// Memory in temporary files, and how much of it a checkpoint would take.
#include "platform/scratch.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>

#include "bindings.h"
#include "source/file_source.h"

namespace tensorlift::python {

void bind_scratch(nb::module_& module) {
  nb::class_<Scratch>(module, "Scratch", "Zeros in a temporary file, which a fork does not share.")
      .def("memory",
           [](const std::shared_ptr<Scratch>& self) {
             return Memory{{self, self->bytes().data()}, self->bytes().size()};
           })
      .def(
          "reserve",
          [](Scratch& self, std::uint64_t offset, std::uint64_t size_bytes) {
            without_gil([&] { self.reserve(offset, size_bytes); });
          },
          "offset"_a, "size_bytes"_a, "Claims room on disk. A range must have it before its use.")
      .def("detach", &Scratch::detach, "Later writes go to RAM, as they do after any fork.")
      .def_prop_ro("is_detached", &Scratch::is_detached);
  module.def("allocate_scratch", &allocate_scratch, "size_bytes"_a);
  module.def("map_scratch", &map_scratch, "descriptor"_a, "size_bytes"_a);
  module.def(
      "own_mappings_of",
      [](const std::filesystem::path& path) {
        std::vector<std::pair<std::uintptr_t, std::size_t>> spans;
        for (const std::span<std::byte> each : own_mappings_of(path)) {
          spans.emplace_back(reinterpret_cast<std::uintptr_t>(each.data()), each.size());
        }
        return spans;
      },
      "path"_a, "The address and the size of each.");
  module.def("scratch_count", &scratch_count);
  module.def(
      "storage_bytes",
      [](const OpenCheckpoint& checkpoint) {
        std::uint64_t total = 0;
        for (const Storage& each : checkpoint.manifest->storages) total += each.extent.size_bytes;
        return total;
      },
      "checkpoint"_a);
}

}  // namespace tensorlift::python
