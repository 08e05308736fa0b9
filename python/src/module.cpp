#include "base/thread_pool.h"
#include "base/warm_heap.h"
#include "bindings.h"
#include "placement/advice.h"
#include "plan/plan.h"
#include "platform/memory.h"
#include "platform/process.h"
#include "tensorlift/tensorlift.h"

namespace tensorlift::python {

void bind_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      const nb::object raised = nb::module_::import_("tensorlift._base.errors")
                                    .attr("from_native")(to_string(error.kind()),
                                                         to_str(error.what()), error.system_code());
      PyErr_SetObject(raised.type().ptr(), raised.ptr());
    }
  });
}

namespace {

void bind_basics(nb::module_& module) {
  module.attr("VERSION") = version();
  module.attr("PLATFORM") = TENSORLIFT_PLATFORM;
  module.attr("DEFAULT_HOST_BUDGET") = kDefaultHostBudget;
  module.def("empty_cache", [] { without_gil(empty_cache); });
  module.def("stop_idle_threads", &stop_idle_threads);
  module.def(
      "with_warm_heap",
      [](std::size_t size_bytes, const Function<nb::any()>& work) {
        const WarmHeap heap(size_bytes);
        return nb::borrow<nb::any>(trapping_exit([&] { return work(); }));
      },
      "size_bytes"_a, "work"_a);
  module.def("parse_size", &parse_size, "text"_a);
  module.def("check_host_budget", &check_host_budget, "size_bytes"_a);
  module.def("anonymous_resident_bytes", &anonymous_resident_bytes);
  module.attr("MOVES_PAGES") = can_move_pages();
  module.def(
      "move_pages",
      [](std::uintptr_t from, std::uintptr_t to, std::size_t size_bytes) {
        move_pages({reinterpret_cast<std::byte*>(from), size_bytes},
                   reinterpret_cast<std::byte*>(to));
      },
      "from_address"_a, "to_address"_a, "size_bytes"_a);
  module.def("printable", [](const nb::str& text) { return printable(from_str(text)); }, "text"_a);
  module.def("quote", [](const nb::str& text) { return quote(from_str(text)); }, "text"_a);
}

void bind_placement(nb::module_& module) {
  using Self = const MapLocation&;
  nb::class_<MapLocation>(module, "MapLocation")
      .def(nb::init<>())
      .def(nb::init<std::string_view>(), "rules"_a)
      .def("add_rule", &MapLocation::add_rule, "saved"_a, "device"_a)
      .def(
          "resolve",
          [](Self self, const nb::str& saved) { return to_str(self.resolve(from_str(saved))); },
          "saved"_a)
      .def(
          "misses_all",
          [](Self self, const OpenCheckpoint& checkpoint) {
            return self.misses_all(checkpoint.manifest->locations);
          },
          "checkpoint"_a);
  module.def(
      "absent_device_advice",
      [](const OpenCheckpoint& checkpoint, const std::vector<std::string>& present) {
        return absent_device_advice(checkpoint.manifest->locations, present);
      },
      "checkpoint"_a, "present"_a);
}

}  // namespace
}  // namespace tensorlift::python

NB_MODULE(_native, module) {
  using namespace tensorlift::python;
  // Daemon threads and tracebacks can hold objects past the interpreter's end. That is no leak.
  nb::set_leak_warnings(false);
  prepare_for_exit();
  bind_errors();
  bind_basics(module);
  bind_dtypes(module);
  bind_checkpoint(module);
  bind_placement(module);
  bind_devices(module);
  bind_arrays(module);
  bind_moves(module);
  bind_plain_reader(module);
  bind_sources(module);
  bind_remote(module);
  bind_request(module);
  bind_scratch(module);
  bind_state_dict(module);
}
