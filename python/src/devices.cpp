// The devices that Python hands to the engine.
#include <array>

#include "bindings.h"
#include "devices/backends.h"
#include "platform/memory.h"
#include "tensorlift/d3d12.h"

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

// A Copy that Python may keep.
struct SlotCopy {
  std::uint64_t handle;
  std::uint64_t buffer_offset;
  std::size_t slot_offset;
  std::size_t size_bytes;
};

List<SlotCopy> list_copies(std::span<const Copy> copies) {
  List<SlotCopy> listed;
  for (const Copy& copy : copies) {
    if (copy.size_bytes == 0) continue;
    listed.append(
        SlotCopy{copy.buffer->handle, copy.buffer_offset, copy.staging_offset, copy.size_bytes});
  }
  return listed;
}

// Calls `copy(slot, copies)`, which knows the direction, and is done with the slot when it returns.
class CallbackDevice final : public Device {
 public:
  explicit CallbackDevice(nb::object copy) : copy_(std::move(copy)) {}

  Caps caps() const override {
    return {.name = "callback", .caller_thread = true, .staging_kind = "python"};
  }

  Buffer allocate(std::uint64_t /*size_bytes*/) override {
    fail(ErrorKind::unsupported, "the caller allocates for this device");
  }

  std::unique_ptr<Staging> staging(std::size_t size_bytes) override {
    return std::make_unique<SharedStaging>(size_bytes);
  }

  void submit(Staging& staging, Direction /*direction*/, std::span<const Copy> copies) override {
    with_gil([&] { copy_(dynamic_cast<SharedStaging&>(staging).memory(), list_copies(copies)); });
  }

  void wait(Staging& /*staging*/) override {}

 private:
  nb::object copy_;
};

// A _Slot of _devices/streams.py. The pool may destroy it on any thread.
class StreamStaging final : public Staging {
 public:
  StreamStaging(nb::object slot, std::size_t size_bytes)
      : bytes_(reinterpret_cast<std::byte*>(nb::cast<std::uintptr_t>(slot.attr("address"))),
               size_bytes),
        slot_(std::move(slot)) {}

  ~StreamStaging() override {
    with_gil([&] { slot_.reset(); });
  }

  std::span<std::byte> bytes() override { return bytes_; }

  nb::handle slot() const { return slot_; }

 private:
  std::span<std::byte> bytes_;
  nb::object slot_;
};

// Calls a _Copier of _devices/streams.py.
class StreamDevice final : public Device {
 public:
  StreamDevice(std::string type, nb::object copier)
      : type_(std::move(type)), copier_(std::move(copier)) {}

  Caps caps() const override {
    return {.name = type_, .caller_thread = true, .staging_kind = "torch " + type_};
  }

  Buffer allocate(std::uint64_t /*size_bytes*/) override {
    fail(ErrorKind::unsupported, "the caller allocates for this device");
  }

  std::unique_ptr<Staging> staging(std::size_t size_bytes) override {
    return with_gil([&] {
      return std::make_unique<StreamStaging>(copier_.attr("make_slot")(size_bytes), size_bytes);
    });
  }

  void submit(Staging& staging, Direction direction, std::span<const Copy> copies) override {
    with_gil([&] {
      copier_.attr("submit")(dynamic_cast<StreamStaging&>(staging).slot(),
                             direction == Direction::to_device, list_copies(copies));
    });
  }

  void wait(Staging& staging) override {
    with_gil([&] {
      try {
        copier_.attr("wait")(dynamic_cast<StreamStaging&>(staging).slot());
      } catch (const nb::python_error& error) {
        // Ctrl-C can arrive before the first line, and the copies must not outlast the transfer.
        if (error.matches(PyExc_Exception)) throw;
        copier_.attr("wait")(dynamic_cast<StreamStaging&>(staging).slot());
        throw;
      }
    });
  }

 private:
  std::string type_;
  nb::object copier_;
};

// Returns the function that unpins. Only that does, so that no driver is called at exit.
Function<void()> pin_memory(int index, std::uintptr_t address, std::size_t size_bytes) {
  using Pin = std::shared_ptr<void>;
  const auto held = std::make_shared<Pin*>(new Pin(without_gil(
      [&] { return pin_for_cuda(index, {reinterpret_cast<std::byte*>(address), size_bytes}); })));
  return nb::borrow<Function<void()>>(nb::cpp_function([held] {
    const Pin* const pin = std::exchange(*held, nullptr);
    without_gil([&] { delete pin; });
  }));
}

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
  nb::class_<SlotCopy>(module, "Copy", "Between a slot and the buffer of a handle. All in bytes.")
      .def(nb::init<std::uint64_t, std::uint64_t, std::size_t, std::size_t>(), "handle"_a,
           "buffer_offset"_a, "slot_offset"_a, "size_bytes"_a)
      .def_ro("handle", &SlotCopy::handle)
      .def_ro("buffer_offset", &SlotCopy::buffer_offset)
      .def_ro("slot_offset", &SlotCopy::slot_offset)
      .def_ro("size_bytes", &SlotCopy::size_bytes);
  using Adapter = const D3D12Adapter&;
  nb::class_<D3D12Adapter>(module, "D3D12Adapter")
      .def_prop_ro("name", [](Adapter self) { return self.device.name; })
      .def_prop_ro("description", [](Adapter self) { return to_str(self.device.description); })
      .def_prop_ro("memory_bytes", [](Adapter self) { return self.device.memory_bytes; })
      .def_ro("luid", &D3D12Adapter::luid)
      .def_ro("onnxruntime_device_id", &D3D12Adapter::onnxruntime_device_id);
  module.def("list_d3d12_adapters", [] { return without_gil(list_d3d12_adapters); });
  module.def("cpu_device", [] { return open_device("cpu"); });
  module.def(
      "cuda_device",
      [](int index, std::uintptr_t stream) {
        return without_gil([&] { return open_cuda_after(index, stream); });
      },
      "index"_a, "stream"_a);
  module.def("pin_for_cuda", &pin_memory, "index"_a, "address"_a, "size_bytes"_a);
  module.def(
      "stream_device",
      [](std::string type, nb::object copier) -> std::shared_ptr<Device> {
        return std::make_shared<StreamDevice>(std::move(type), std::move(copier));
      },
      "type"_a, "copier"_a);
  module.def(
      "callback_device",
      [](const Function<void(Memory, List<SlotCopy>)>& copy) -> std::shared_ptr<Device> {
        return std::make_shared<CallbackDevice>(copy);
      },
      "copy"_a);
}

}  // namespace tensorlift::python
