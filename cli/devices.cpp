
#include "common.h"
#include "tensorlift/d3d12.h"

namespace tensorlift::cli {
namespace {

// Adds what other programs know a Direct3D adapter by to `fields`, and returns it as text.
std::string identify(const DeviceInfo& device, Json& fields) {
  fields["luid"] = fields["onnxruntime_device_id"] = Json();
  for (const D3D12Adapter& adapter : list_d3d12_adapters()) {
    if (adapter.device.name != device.name || !adapter.luid || !adapter.onnxruntime_device_id)
      continue;
    const std::string luid = fmt::format("{:#018x}", *adapter.luid);
    fields["luid"] = luid;
    fields["onnxruntime_device_id"] = *adapter.onnxruntime_device_id;
    return fmt::format(" (LUID {}, ONNX Runtime's device_id {})", luid,
                       *adapter.onnxruntime_device_id);
  }
  return "";
}

}  // namespace

void devices(const Arguments& arguments) {
  Json backends = Json::array();
  std::vector<std::vector<std::string>> rows = {{"DEVICE", "MEMORY", "DESCRIPTION"}};
  for (const BackendInfo& backend : list_backends()) {
    Json listed = Json::array();
    for (const DeviceInfo& device : backend.devices) {
      listed.push_back({{"name", device.name},
                        {"description", device.description},
                        {"memory_bytes", device.memory_bytes}});
      const std::string more = backend.name == "d3d12" ? identify(device, listed.back()) : "";
      rows.push_back(
          {device.name, human_bytes(device.memory_bytes), printable(device.description) + more});
    }
    const bool available = !backend.devices.empty();
    if (!available)
      rows.push_back({backend.name, "-", "unavailable: " + backend.unavailable_reason});
    backends.push_back(
        {{"name", backend.name},
         {"devices", std::move(listed)},
         {"unavailable_reason", available ? Json() : Json(backend.unavailable_reason)}});
  }
  if (arguments.json) return print_json({{"backends", std::move(backends)}});
  print_table(rows);
}

}  // namespace tensorlift::cli
