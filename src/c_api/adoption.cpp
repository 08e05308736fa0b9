// The C interface to Vulkan and Direct3D 12 devices that the caller uses too.
#include "c_api/boundary.h"
#include "tensorlift/d3d12.h"
#include "tensorlift/vulkan.h"

using namespace tensorlift;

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
