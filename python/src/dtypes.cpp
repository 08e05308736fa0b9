// The core's table of dtypes, which is the only one.
#include "bindings.h"

namespace tensorlift::python {

void bind_dtypes(nb::module_& module) {
  using Self = const DTypeTraits&;
  nb::class_<DTypeTraits>(module, "DType", "There is one object for each dtype.")
      .def_ro("name", &DTypeTraits::name, "torch's.")
      .def_ro("size_bytes", &DTypeTraits::size_bytes)
      .def_ro("storage_class", &DTypeTraits::storage_class, "Empty if torch saves it untyped.")
      .def_ro("safetensors_code", &DTypeTraits::safetensors_code, "Empty if it has none.")
      .def_prop_ro("is_cast_source", [](Self self) { return is_cast_source(self.dtype); })
      .def_prop_ro("is_cast_target", [](Self self) { return is_cast_target(self.dtype); })
      .def_prop_ro("is_quantized", [](Self self) { return is_quantized(self.dtype); });

  using ByName = Dict<nb::str, DTypeTraits>;
  const ByName by_name;
  for (const DTypeTraits& dtype : all_dtypes()) {
    by_name[to_str(dtype.name)] = nb::cast(&dtype, nb::rv_policy::reference);
  }
  module.attr("_dtypes") = by_name;  // Keeps the objects, and so their identity.
  module.def("dtypes", [held = nb::handle(by_name)] { return nb::borrow<ByName>(held); });
  module.def(
      "cast_target",
      [](const nb::str& name) {
        const std::string text = from_str(name);
        check_cast_target(text);
        return to_record(parse_dtype(text).value_or(DType::float32));
      },
      "name"_a, nb::rv_policy::reference, "Raises unless loads can cast to that dtype.");
}

}  // namespace tensorlift::python
