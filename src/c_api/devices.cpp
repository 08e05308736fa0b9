// The C interface to devices, and the device that a table of C callbacks makes.
#include "c_api/boundary.h"
#include "devices/device_name.h"
#include "platform/memory.h"

namespace tensorlift::c {
namespace {

// Shared by the device and its buffers.
class Callbacks : public tl_device_callbacks {
 public:
  explicit Callbacks(const tl_device_callbacks& given) : tl_device_callbacks(given) {
    const auto parsed = parse_device_name(required(name, "the device's name"));
    if (!parsed || parsed->type == "meta") {
      fail(ErrorKind::invalid_argument, "{} cannot name a device; write it as npu or npu:0",
           quote(name));
    }
    spelled = to_string(*parsed);
    required(upload, "the upload callback");
  }

  Callbacks(const Callbacks&) = delete;
  Callbacks& operator=(const Callbacks&) = delete;

  ~Callbacks() {
    if (is_adopted && destroy != nullptr) destroy(user);
  }

  template <class... Parameters, class... Arguments>
  void call(std::string_view action, tl_status (*callback)(void*, Parameters...),
            Arguments... arguments) const {
    if (callback == nullptr) {
      fail(ErrorKind::unsupported, "{} has no callback to {}", spelled, action);
    }
    const tl_status status = callback(user, arguments...);
    if (status == TL_OK) return;
    const char* words = describe_error != nullptr ? describe_error(user) : nullptr;
    fail_with(status,
              fmt::format("{} cannot {}: {}", spelled, action,
                          words != nullptr ? printable(words) : fmt::format("status {}", status)));
  }

  std::string spelled;
  bool is_adopted = false;
};

class CallbackStaging final : public Staging {
 public:
  CallbackStaging(const Callbacks& callbacks, std::size_t size_bytes)
      : callbacks_(callbacks), pages_(size_bytes) {
    if (callbacks.register_staging == nullptr) return;
    callbacks.call("register staging memory", callbacks.register_staging, pages_.bytes().data(),
                   pages_.bytes().size());
  }

  ~CallbackStaging() override {
    const std::span<std::byte> range = pages_.bytes();
    if (is_busy && callbacks_.wait != nullptr) {
      callbacks_.wait(callbacks_.user, range.data(), range.size());
    }
    if (callbacks_.unregister_staging != nullptr) {
      callbacks_.unregister_staging(callbacks_.user, range.data(), range.size());
    }
  }

  std::span<std::byte> bytes() override { return pages_.bytes(); }

  bool is_busy = false;

 private:
  const Callbacks& callbacks_;
  Pages pages_;
};

class Allocation {
 public:
  Allocation(std::shared_ptr<const Callbacks> callbacks, std::uint64_t size_bytes)
      : buffer{0, 0, size_bytes}, callbacks_(std::move(callbacks)) {
    callbacks_->call("allocate", callbacks_->allocate, size_bytes, &buffer);
  }

  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  ~Allocation() {
    if (callbacks_->release != nullptr) callbacks_->release(callbacks_->user, &buffer);
  }

  tl_buffer buffer;

 private:
  std::shared_ptr<const Callbacks> callbacks_;
};

class CallbackDevice final : public Device {
 public:
  explicit CallbackDevice(std::shared_ptr<const Callbacks> callbacks)
      : callbacks_(std::move(callbacks)) {}

  Caps caps() const override {
    return {.name = callbacks_->spelled, .caller_thread = callbacks_->caller_thread != 0};
  }

  Buffer allocate(std::uint64_t size_bytes) override {
    if (size_bytes == 0) return {};
    auto allocation = std::make_shared<Allocation>(callbacks_, size_bytes);
    Buffer buffer = borrow(allocation->buffer);
    buffer.owner = std::move(allocation);
    return buffer;
  }

  std::unique_ptr<Staging> staging(std::size_t size_bytes) override {
    return std::make_unique<CallbackStaging>(*callbacks_, size_bytes);
  }

  void submit(Staging& staging, Direction direction, std::span<const Copy> copies) override {
    for (const Copy& copy : copies) {
      if (copy.size_bytes == 0) continue;
      dynamic_cast<CallbackStaging&>(staging).is_busy = true;
      const tl_buffer buffer = to_c(*copy.buffer);
      std::byte* host = &staging.bytes()[copy.staging_offset];
      if (direction == Direction::to_device) {
        callbacks_->call("upload", callbacks_->upload, &buffer, copy.buffer_offset, host,
                         copy.size_bytes);
      } else {
        callbacks_->call("download", callbacks_->download, &buffer, copy.buffer_offset, host,
                         copy.size_bytes);
      }
    }
  }

  void wait(Staging& staging) override {
    bool& is_busy = dynamic_cast<CallbackStaging&>(staging).is_busy;
    if (std::exchange(is_busy, false) && callbacks_->wait != nullptr) {
      callbacks_->call("finish a copy", callbacks_->wait, staging.bytes().data(),
                       staging.bytes().size());
    }
  }

 private:
  std::shared_ptr<const Callbacks> callbacks_;
};

}  // namespace
}  // namespace tensorlift::c

using namespace tensorlift;

tl_status tl_list_devices(void (*visit)(void*, const char*, int32_t, const char*, uint64_t),
                          void* user) {
  return c::guard([&] {
    c::required(visit, "visit");
    for (const BackendInfo& backend : list_backends()) {
      if (backend.devices.empty()) {
        visit(user, backend.name.c_str(), 0, backend.unavailable_reason.c_str(), 0);
      }
      for (const DeviceInfo& device : backend.devices) {
        visit(user, device.name.c_str(), 1, device.description.c_str(), device.memory_bytes);
      }
    }
  });
}

tl_status tl_device_open(const char* name, tl_device** device) {
  return c::produce(device, [&] { return new tl_device{open_device(c::required(name, "name"))}; });
}

tl_status tl_device_create(const tl_device_callbacks* callbacks, tl_device** device) {
  return c::produce(device, [&] {
    const auto shared = std::make_shared<c::Callbacks>(
        c::read_sized(*c::required(callbacks, "callbacks"), "tl_device_callbacks"));
    auto* made = new tl_device{std::make_shared<c::CallbackDevice>(shared)};
    shared->is_adopted = true;
    return made;
  });
}

void tl_device_free(tl_device* device) {
  delete device;
}

tl_status tl_empty_cache() {
  return c::guard(empty_cache);
}
