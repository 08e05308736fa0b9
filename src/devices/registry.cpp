// Finds a back end by name.
#include <array>

#include "base/fail.h"
#include "devices/backends.h"
#include "devices/device_name.h"

namespace tensorlift {
namespace {

struct Backend {
  std::string_view name;
  std::vector<DeviceInfo> (*list)();
  std::shared_ptr<Device> (*open)(int index);
};

constexpr auto kBackends = std::to_array<Backend>({
    {"cpu", list_cpu, open_cpu},
    {"cuda", list_cuda, open_cuda},
    {"vulkan", list_vulkan, open_vulkan},
    {"d3d12", list_d3d12, open_d3d12},
});

std::shared_ptr<Device> open_backend(std::string_view text) {
  auto name = parse_device_name(text);
  if (name && name->type == "dml")
    name->type = "d3d12";  // DirectML works on Direct3D 12's buffers.
  for (const Backend& backend : kBackends) {
    if (name && backend.name == name->type) return backend.open(name->index.value_or(0));
  }
  fail(ErrorKind::unavailable, "the native library has no back end of that name");
}

}  // namespace

std::shared_ptr<Device> open_device(std::string_view name) {
  try {
    return open_backend(name);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unavailable) throw;
    throw error.about(fmt::format("device {} is not available", quote(name)));
  }
}

std::vector<BackendInfo> list_backends() {
  std::vector<BackendInfo> backends;
  for (const Backend& backend : kBackends) {
    BackendInfo& info = backends.emplace_back();
    info.name = backend.name;
    try {
      info.devices = backend.list();
    } catch (const Error& error) {
      info.unavailable_reason = error.what();
    }
  }
  return backends;
}

}  // namespace tensorlift
