#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cstring>

#include "base/dtype_traits.h"
#include "base/system.h"
#include "base/thread_pool.h"
#include "base/warm_heap.h"
#include "bindings.h"
#include "plan/plan.h"
#include "tensorlift/tensorlift.h"

namespace tensorlift::python {

void bind_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      const nb::object raised = nb::module_::import_("tensorlift._errors")
                                    .attr("from_native")(to_string(error.kind()),
                                                         to_str(error.what()), error.system_code());
      PyErr_SetObject(raised.type().ptr(), raised.ptr());
    }
  });
}

namespace {

void bind_basics(nb::module_& module) {
  module.attr("VERSION") = version();
  module.attr("DEFAULT_HOST_BUDGET") = kDefaultHostBudget;
  nb::list dtypes;
  for (const DTypeTraits& dtype : all_dtypes()) {
    dtypes.append(
        nb::make_tuple(dtype.name, dtype.size_bytes, dtype.storage_class, dtype.safetensors_code));
  }
  module.attr("DTYPES") = dtypes;
  module.def("empty_cache", [] { without_gil(empty_cache); });
  module.def("stop_idle_threads", &stop_idle_threads);
  module.def("with_warm_heap", [](std::size_t size_bytes, nb::handle work) {
    const WarmHeap heap(size_bytes);
    return trapping_exit([&] { return work(); });
  });
  module.def("parse_size", &parse_size);
  module.def("check_host_budget", &check_host_budget);
  module.def("anonymous_resident_bytes", &anonymous_resident_bytes);
  module.def("same_bytes", [](std::uintptr_t first, std::uintptr_t second, std::size_t size_bytes) {
    return without_gil([&] {
      return std::memcmp(reinterpret_cast<void*>(first), reinterpret_cast<void*>(second),
                         size_bytes) == 0;
    });
  });
  module.def("printable", [](nb::handle text) { return printable(from_str(text)); });
  module.def("quote", [](nb::handle text) { return quote(from_str(text)); });

  nb::class_<MapLocation>(module, "MapLocation")
      .def(nb::init<>())
      .def(nb::init<std::string_view>())
      .def("add_rule", &MapLocation::add_rule)
      .def("resolve", [](const MapLocation& rules,
                         nb::handle saved) { return to_str(rules.resolve(from_str(saved))); })
      .def("misses_all", [](const MapLocation& rules, const OpenCheckpoint& checkpoint) {
        return rules.misses_all(checkpoint.manifest->locations);
      });
}

}  // namespace
}  // namespace tensorlift::python

NB_MODULE(_native, module) {
  using namespace tensorlift::python;
  // Daemon threads and tracebacks can hold objects past the interpreter's end. That is no leak.
  nb::set_leak_warnings(false);
  bind_errors();
  bind_checkpoint(module);
  bind_basics(module);
  bind_devices(module);
  bind_arrays(module);
  bind_moves(module);
  bind_plain_reader(module);
  bind_remote(module);
  bind_request(module);
}
