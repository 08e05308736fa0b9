// The C interface to Vulkan and Direct3D 12 devices that the caller uses too.
#include "c_api/boundary.h"
#include "tensorlift/d3d12.h"
#include "tensorlift/vulkan.h"

using namespace tensorlift;

tl_status tl_d3d12_adapter(int32_t index, uint64_t* luid, int32_t* onnxruntime_device_id) {
  return c::guard([&] {
    const std::vector<D3D12Adapter> adapters = list_d3d12_adapters();
    if (index < 0 || static_cast<std::size_t>(index) >= adapters.size()) {
      fail(ErrorKind::unavailable, "Direct3D 12 has no adapter {}", index);
    }
    const D3D12Adapter& adapter = adapters[static_cast<std::size_t>(index)];
    *c::required(luid, "luid") = adapter.luid.value_or(0);
    *c::required(onnxruntime_device_id, "onnxruntime_device_id") =
        adapter.onnxruntime_device_id.value_or(-1);
  });
}

tl_status tl_device_adopt_d3d12(void* d3d12_device, void* queue, tl_device** device) {
  return c::produce(device, [&] { return new tl_device{adopt_d3d12_device(d3d12_device, queue)}; });
}

tl_status tl_device_adopt_vulkan(const tl_vulkan_handles* handles, tl_device** device) {
  return c::produce(device, [&] {
    const auto given = c::read_sized(*c::required(handles, "handles"), "tl_vulkan_handles");
    const VulkanHandles adopted{.instance = given.instance,
                                .physical_device = given.physical_device,
                                .device = given.device,
                                .queue = given.queue,
                                .queue_family = given.queue_family,
                                .get_instance_proc_addr = given.get_instance_proc_addr,
                                .external_memory_host = given.external_memory_host != 0};
    return new tl_device{adopt_vulkan_device(adopted, {}, given.buffer_usage)};
  });
}
