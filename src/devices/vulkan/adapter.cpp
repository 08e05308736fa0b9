#include "devices/vulkan/adapter.h"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <set>
#include <string_view>
#include <tuple>
#include <utility>

#include "base/fail.h"

namespace tensorlift::vulkan {
namespace {

constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags kVisible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT;
constexpr VkMemoryPropertyFlags kCoherent = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
constexpr VkMemoryPropertyFlags kCached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;

void read_limits(const InstanceApi& api, Adapter& adapter) {
  const auto extensions = enumerate<VkExtensionProperties>([&](auto* count, auto* items) {
    check_available(
        api.vkEnumerateDeviceExtensionProperties(adapter.handle, nullptr, count, items));
  });
  const auto supports = [&](std::string_view name) {
    return std::ranges::any_of(extensions,
                               [&](auto& found) { return name == found.extensionName; });
  };
  auto all = blank<VkPhysicalDeviceProperties2>(VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2);
  auto allocations = blank<VkPhysicalDeviceMaintenance3Properties>(
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES);
  auto buffers = blank<VkPhysicalDeviceMaintenance4Properties>(
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_4_PROPERTIES);
  auto imports = blank<VkPhysicalDeviceExternalMemoryHostPropertiesEXT>(
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT);
  const auto ask_for = [&](auto& part) { part.pNext = std::exchange(all.pNext, &part); };
  ask_for(allocations);
  buffers.maxBufferSize = VK_WHOLE_SIZE;
  if (supports(VK_KHR_MAINTENANCE_4_EXTENSION_NAME)) ask_for(buffers);
  if (supports(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME)) ask_for(imports);
  api.vkGetPhysicalDeviceProperties2(adapter.handle, &all);
  adapter.largest_bytes = std::min(allocations.maxMemoryAllocationSize, buffers.maxBufferSize);
  adapter.import_unit_bytes = imports.minImportedHostPointerAlignment;
}

void choose_memory_types(Adapter& adapter) {
  std::set<std::uint32_t> heaps;
  for (std::uint32_t type = 0; type < adapter.memory.memoryTypeCount; ++type) {
    // Other flags mark memory that is protected, or transient, or needs a feature enabled.
    const VkMemoryPropertyFlags flags = adapter.memory.memoryTypes[type].propertyFlags;
    if ((flags & ~(kLocal | kVisible | kCoherent | kCached)) != 0) continue;
    if (adapter.type_has(type, kVisible)) adapter.staging_types.push_back(type);
    // An integrated GPU may call only a small part of the RAM local, and reach the rest as well.
    if (!adapter.type_has(type, kLocal) && !adapter.unified) continue;
    adapter.tensor_types.push_back(type);
    heaps.insert(adapter.heap_of(type));
  }
  for (const std::uint32_t heap : heaps) {
    adapter.capacity_bytes += adapter.memory.memoryHeaps[heap].size;
  }
  // On a discrete GPU, the memory that the host can map is a scarce window.
  std::ranges::stable_sort(adapter.tensor_types, std::greater(), [&](std::uint32_t type) {
    return std::tuple(adapter.type_has(type, kLocal),
                      adapter.memory.memoryHeaps[adapter.heap_of(type)].size,
                      adapter.type_has(type, kVisible | kCoherent) == adapter.unified);
  });
  // Cached above all: checksums read the staging memory.
  std::ranges::stable_sort(adapter.staging_types, std::greater(), [&](std::uint32_t type) {
    return std::tuple(adapter.type_has(type, kCached), !adapter.type_has(type, kLocal),
                      adapter.type_has(type, kCoherent));
  });
}

// Returns whether it can compute.
bool choose_queues(const InstanceApi& api, Adapter& adapter) {
  const auto families = enumerate<VkQueueFamilyProperties>([&](auto* count, auto* items) {
    api.vkGetPhysicalDeviceQueueFamilyProperties(adapter.handle, count, items);
  });
  constexpr VkQueueFlags kCopying =
      VK_QUEUE_GRAPHICS_BIT | VK_QUEUE_COMPUTE_BIT | VK_QUEUE_TRANSFER_BIT;
  constexpr VkQueueFlags kIncidental = VK_QUEUE_SPARSE_BINDING_BIT | VK_QUEUE_PROTECTED_BIT;
  std::optional<std::uint32_t> compute;
  std::optional<std::uint32_t> second_compute;
  std::optional<std::uint32_t> copy_engine;  // Not a video engine, though those can copy too.
  for (std::uint32_t family = 0; family < families.size(); ++family) {
    const VkQueueFlags flags = families[family].queueFlags & ~kIncidental;
    if ((flags & kCopying) != 0) adapter.families.push_back(family);
    if ((flags & VK_QUEUE_COMPUTE_BIT) != 0) (compute ? second_compute : compute) = family;
    if (flags == VK_QUEUE_TRANSFER_BIT && !copy_engine) copy_engine = family;
  }
  if (!compute) return false;
  const std::uint32_t transfer = copy_engine.value_or(second_compute.value_or(*compute));
  const bool second_queue = transfer == *compute && families[transfer].queueCount > 1;
  adapter.compute_queue = {*compute, 0};
  adapter.transfer_queue = {transfer, second_queue ? 1U : 0U};
  return true;
}

auto rank_of(const Adapter& adapter) {
  constexpr std::array kOrder = {
      VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
      VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU, VK_PHYSICAL_DEVICE_TYPE_OTHER};
  return std::ranges::find(kOrder, adapter.properties.deviceType) - kOrder.begin();
}

}  // namespace

std::vector<Adapter> find_adapters(const InstanceApi& api) {
  const auto handles = enumerate<VkPhysicalDevice>([&](auto* count, auto* items) {
    const VkResult result = api.vkEnumeratePhysicalDevices(api.instance, count, items);
    // The loader's answer when drivers are installed, but none has a device.
    if (result != VK_ERROR_INITIALIZATION_FAILED) return check_available(result);
    *count = 0;
  });
  std::vector<Adapter> adapters;
  for (VkPhysicalDevice handle : handles) {
    Adapter adapter;
    adapter.handle = handle;
    api.vkGetPhysicalDeviceProperties(handle, &adapter.properties);
    if (adapter.properties.apiVersion < VK_API_VERSION_1_1 || !choose_queues(api, adapter))
      continue;
    adapter.unified = adapter.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU ||
                      adapter.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    api.vkGetPhysicalDeviceMemoryProperties(handle, &adapter.memory);
    choose_memory_types(adapter);
    read_limits(api, adapter);
    adapters.push_back(std::move(adapter));
  }
  if (adapters.empty()) {
    fail(ErrorKind::unavailable, "the Vulkan drivers see no device with Vulkan 1.1 and compute");
  }
  std::ranges::stable_sort(adapters, {}, rank_of);
  for (std::size_t i = 0; i < adapters.size(); ++i) adapters[i].name = fmt::format("vulkan:{}", i);
  return adapters;
}

}  // namespace tensorlift::vulkan
