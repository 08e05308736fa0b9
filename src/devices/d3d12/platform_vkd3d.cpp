// Direct3D 12 over Vulkan, through vkd3d. There is no DXGI: the adapters are Vulkan's.
#include <sys/eventfd.h>

#include <algorithm>
#include <chrono>
#include <span>
#include <thread>

#include "devices/d3d12/platform.h"
#include "devices/d3d12/result.h"
#include "platform/library.h"

#define VK_NO_PROTOTYPES
#define VKD3D_NO_PROTOTYPES
#include <vkd3d.h>

namespace tensorlift::d3d12 {
namespace {

// Our name, the library, the exported symbol.
#define TENSORLIFT_VKD3D_FUNCTIONS(X)                        \
  X(create_instance, vkd3d, vkd3d_create_instance)           \
  X(release_instance, vkd3d, vkd3d_instance_decref)          \
  X(vulkan_instance, vkd3d, vkd3d_instance_get_vk_instance)  \
  X(create_device, vkd3d, vkd3d_create_device)               \
  X(instance_of, vkd3d, vkd3d_instance_from_device)          \
  X(physical_device_of, vkd3d, vkd3d_get_vk_physical_device) \
  X(physical_devices, vulkan, vkEnumeratePhysicalDevices)    \
  X(properties, vulkan, vkGetPhysicalDeviceProperties)       \
  X(memory_properties, vulkan, vkGetPhysicalDeviceMemoryProperties)

struct Driver {
  SharedLibrary vkd3d{"libvkd3d.so.1"};
  SharedLibrary vulkan{"libvulkan.so.1"};
// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is a declarator.
#define TENSORLIFT_LOOK_UP(name, library, exported) \
  PFN_##exported name = reinterpret_cast<PFN_##exported>((library).symbol(#exported));
  TENSORLIFT_VKD3D_FUNCTIONS(TENSORLIFT_LOOK_UP)
#undef TENSORLIFT_LOOK_UP
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

// On vkd3d an event is whatever the creator of the instance says. Ours are eventfd descriptors,
// for callers that use our devices; the library itself waits without events.
HRESULT signal_event(HANDLE event) {
  const auto descriptor = static_cast<int>(reinterpret_cast<std::intptr_t>(event));
  return eventfd_write(descriptor, 1) == 0 ? S_OK : E_FAIL;
}

std::shared_ptr<vkd3d_instance> create_instance() {
  vkd3d_instance_create_info info{};
  info.type = VKD3D_STRUCTURE_TYPE_INSTANCE_CREATE_INFO;
  info.pfn_signal_event = signal_event;
  info.wchar_size = sizeof(WCHAR);
  vkd3d_instance* instance = nullptr;
  check_available(driver().create_instance(&info, &instance), "vkd3d cannot start Vulkan");
  return {instance, driver().release_instance};
}

std::vector<VkPhysicalDevice> physical_devices_of(vkd3d_instance* instance) {
  VkInstance vulkan = driver().vulkan_instance(instance);
  std::uint32_t count = 0;
  if (driver().physical_devices(vulkan, &count, nullptr) < 0) return {};
  std::vector<VkPhysicalDevice> devices(count);
  if (driver().physical_devices(vulkan, &count, devices.data()) < 0) return {};
  devices.resize(count);
  return devices;
}

VkPhysicalDeviceProperties properties_of(VkPhysicalDevice device) {
  VkPhysicalDeviceProperties properties{};
  driver().properties(device, &properties);
  return properties;
}

int rank_of(VkPhysicalDevice device) {
  switch (properties_of(device).deviceType) {
    case VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: return 0;
    case VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: return 1;
    case VK_PHYSICAL_DEVICE_TYPE_CPU: return 3;
    default: return 2;
  }
}

std::vector<VkPhysicalDevice> ranked_devices_of(vkd3d_instance* instance) {
  std::vector<VkPhysicalDevice> devices = physical_devices_of(instance);
  std::ranges::stable_sort(devices, {}, rank_of);
  return devices;
}

std::uint64_t memory_of(VkPhysicalDevice device) {
  VkPhysicalDeviceMemoryProperties memory{};
  driver().memory_properties(device, &memory);
  std::uint64_t largest_bytes = 0;
  for (const VkMemoryHeap& heap : std::span(memory.memoryHeaps, memory.memoryHeapCount)) {
    if ((heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) == 0) continue;
    largest_bytes = std::max<std::uint64_t>(largest_bytes, heap.size);
  }
  return largest_bytes;
}

// Polls, because nothing tells what kind of event an adopted device expects.
class PollingWaiter final : public FenceWaiter {
 public:
  HRESULT wait_briefly(ID3D12Fence& /*fence*/, std::uint64_t /*value*/) override {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    return S_OK;
  }
};

}  // namespace

std::vector<Adapter> find_adapters() {
  const std::shared_ptr<vkd3d_instance> instance = create_instance();
  std::vector<Adapter> adapters;
  for (VkPhysicalDevice device : ranked_devices_of(instance.get())) {
    adapters.push_back({fmt::format("{} through vkd3d", properties_of(device).deviceName),
                        memory_of(device), adapters.size(),
                        [instance, device](const GUID& iid, void** out) {
                          // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization)
                          vkd3d_device_create_info info{};
                          info.type = VKD3D_STRUCTURE_TYPE_DEVICE_CREATE_INFO;
                          info.minimum_feature_level = D3D_FEATURE_LEVEL_11_0;
                          info.instance = instance.get();
                          info.vk_physical_device = device;
                          return driver().create_device(&info, iid, out);
                        }});
  }
  if (adapters.empty()) fail(ErrorKind::unavailable, "vkd3d sees no Vulkan device");
  return adapters;
}

// Handles differ from one instance to the next; their order does not.
std::uint64_t adapter_id(ID3D12Device& device) {
  const std::vector<VkPhysicalDevice> devices = ranked_devices_of(driver().instance_of(&device));
  const auto found = std::ranges::find(devices, driver().physical_device_of(&device));
  return static_cast<std::uint64_t>(found - devices.begin());
}

std::unique_ptr<FenceWaiter> make_fence_waiter() {
  return std::make_unique<PollingWaiter>();
}

}  // namespace tensorlift::d3d12
