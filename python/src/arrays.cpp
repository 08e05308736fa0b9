// Tensors in the library's own memory, which other libraries take through DLPack.
#include <nanobind/stl/pair.h>

#include "api/dlpack_abi.h"
#include "api/load.h"
#include "bindings.h"
#include "tensorlift/dlpack.h"

namespace tensorlift::python {
namespace {

// A consumer renames the capsule, and from then on answers for the tensor.
template <class Managed>
nb::object to_capsule(void* exported) {
  constexpr bool kIsVersioned = std::is_same_v<Managed, dlpack::Versioned>;
  static constexpr const char* kName = kIsVersioned ? "dltensor_versioned" : "dltensor";
  const auto release = [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, kName) == 0) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(capsule, kName));
    unused->deleter(unused);
  };
  PyObject* capsule = PyCapsule_New(exported, kName, release);
  if (capsule == nullptr) static_cast<Managed*>(exported)->deleter(static_cast<Managed*>(exported));
  return checked(capsule);
}

struct LoadedArrays {
  List<Tensor> arrays;
  List<nb::str> overflowed;
};

LoadedArrays load_arrays(const OpenCheckpoint& checkpoint, const std::string& device,
                         const DTypeTraits* cast, std::uint64_t host_budget, bool verify,
                         const Progress& progress) {
  LoadOptions options{.map_location = device,
                      .transfer = transfer_options(host_budget, verify, progress)};
  options.dtype = from_record(cast);
  const Manifest& manifest = *checkpoint.manifest;
  Weights weights = without_gil([&] {
    return naming_file(manifest.name, [&] {
      Weights loaded = load_weights(manifest, options);
      for (const Tensor& tensor : loaded.tensors) {  // Refuses now what no consumer could take.
        auto* trial = reinterpret_cast<dlpack::Versioned*>(to_dlpack(tensor));
        trial->deleter(trial);
      }
      return loaded;
    });
  });
  List<Tensor> arrays;
  for (Tensor& tensor : weights.tensors) arrays.append(nb::cast(std::move(tensor)));
  return {arrays, to_strs(weights.stats.overflowed)};
}

}  // namespace

void bind_arrays(nb::module_& module) {
  nb::class_<Tensor>(module, "Array")
      .def_prop_ro("shape", [](const Tensor& self) { return to_tuple(self.info.shape); })
      .def_prop_ro("dtype", [](const Tensor& self) { return to_string(self.info.dtype); })
      .def_prop_ro("device", [](const Tensor& self) { return self.device->caps().name; })
      .def("dlpack_device",
           [](const Tensor& self) {
             const dlpack::Place place = dlpack::place_of(self);
             return std::pair<int, int>(place.type, place.index);
           })
      .def(
          "export",
          [](const Tensor& self, bool is_versioned) {
            return is_versioned ? to_capsule<dlpack::Versioned>(to_dlpack(self))
                                : to_capsule<dlpack::Unversioned>(to_unversioned_dlpack(self));
          },
          "is_versioned"_a);
  nb::class_<LoadedArrays>(module, "LoadedArrays")
      .def_ro("arrays", &LoadedArrays::arrays)
      .def_ro("overflowed", &LoadedArrays::overflowed, "Where a finite value became infinite.");
  module.def("load_arrays", &load_arrays, "checkpoint"_a, "device"_a, "cast"_a.none(),
             "host_budget"_a, "verify"_a, "progress"_a);
  module.def(
      "open_device",
      [](std::string_view name) { return without_gil([&] { return open_device(name); }); },
      "name"_a);
}

}  // namespace tensorlift::python
