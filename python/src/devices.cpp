// The devices that Python hands to the engine.
#include <nanobind/stl/shared_ptr.h>

#include <array>

#include "base/system.h"
#include "bindings.h"
#include "tensorlift/device.h"

namespace tensorlift::python {
namespace {

// Shared with Python, because a traceback can keep a view of a slot long after the load.
class SharedStaging final : public Staging {
 public:
  explicit SharedStaging(std::size_t size_bytes) : pages_(std::make_shared<Pages>(size_bytes)) {}

  std::span<std::byte> bytes() override { return pages_->bytes(); }

  Memory memory() const { return {{pages_, pages_->bytes().data()}, pages_->bytes().size()}; }

 private:
  std::shared_ptr<Pages> pages_;
};

// Calls `copy(slot, [(handle, buffer_offset, slot_offset, size_bytes), ...])`, which knows the
// direction, and is done with the slot when it returns.
class CallbackDevice final : public Device {
 public:
  explicit CallbackDevice(nb::object copy) : copy_(std::move(copy)) {}

  Caps caps() const override { return {.name = "callback", .caller_thread = true}; }

  Buffer allocate(std::uint64_t /*size_bytes*/) override {
    fail(ErrorKind::unsupported, "the caller allocates for this device");
  }

  std::unique_ptr<Staging> staging(std::size_t size_bytes) override {
    return std::make_unique<SharedStaging>(size_bytes);
  }

  void submit(Staging& staging, Direction /*direction*/, std::span<const Copy> copies) override {
    const nb::gil_scoped_acquire gil;
    nb::list listed;
    for (const Copy& copy : copies) {
      listed.append(nb::make_tuple(copy.buffer->handle, copy.buffer_offset, copy.staging_offset,
                                   copy.size_bytes));
    }
    copy_(dynamic_cast<SharedStaging&>(staging).memory(), listed);
  }

  void wait(Staging& /*staging*/) override {}

 private:
  nb::object copy_;
};

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Memory& memory = *nb::inst_ptr<Memory>(self);
  return PyBuffer_FillInfo(view, self, memory.data.get(),
                           static_cast<Py_ssize_t>(memory.size_bytes), 0, flags);
}

}  // namespace

void bind_devices(nb::module_& module) {
  static const std::array<PyType_Slot, 2> kBufferSlots = {
      {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {0, nullptr}}};
  const nb::class_<Memory> memory(module, "Memory", nb::type_slots(kBufferSlots.data()));
  const nb::class_<Device> device(module, "Device");
  module.def("cpu_device", [] { return open_device("cpu"); });
  module.def("cuda_device", &open_cuda_after, nb::call_guard<nb::gil_scoped_release>());
  module.def("callback_device", [](nb::object copy) -> std::shared_ptr<Device> {
    return std::make_shared<CallbackDevice>(std::move(copy));
  });
}

}  // namespace tensorlift::python
