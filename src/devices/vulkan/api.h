// The Vulkan loader, found at run time, and the functions that the back end takes from it.
#pragma once

#include <vulkan/vulkan_core.h>

#include <cstdint>
#include <string>
#include <vector>

namespace tensorlift::vulkan {

#define TENSORLIFT_VULKAN_INSTANCE_FUNCTIONS(X) \
  X(vkEnumeratePhysicalDevices)                 \
  X(vkEnumerateDeviceExtensionProperties)       \
  X(vkGetPhysicalDeviceProperties)              \
  X(vkGetPhysicalDeviceProperties2)             \
  X(vkGetPhysicalDeviceMemoryProperties)        \
  X(vkGetPhysicalDeviceQueueFamilyProperties)   \
  X(vkCreateDevice)                             \
  X(vkDestroyDevice)                            \
  X(vkGetDeviceQueue)                           \
  X(vkGetDeviceProcAddr)

#define TENSORLIFT_VULKAN_DEVICE_FUNCTIONS(X) \
  X(vkCreateBuffer)                           \
  X(vkDestroyBuffer)                          \
  X(vkGetBufferMemoryRequirements)            \
  X(vkAllocateMemory)                         \
  X(vkFreeMemory)                             \
  X(vkBindBufferMemory)                       \
  X(vkMapMemory)                              \
  X(vkFlushMappedMemoryRanges)                \
  X(vkInvalidateMappedMemoryRanges)           \
  X(vkCreateCommandPool)                      \
  X(vkDestroyCommandPool)                     \
  X(vkResetCommandPool)                       \
  X(vkAllocateCommandBuffers)                 \
  X(vkBeginCommandBuffer)                     \
  X(vkEndCommandBuffer)                       \
  X(vkCmdCopyBuffer)                          \
  X(vkCmdPipelineBarrier)                     \
  X(vkCreateFence)                            \
  X(vkDestroyFence)                           \
  X(vkResetFences)                            \
  X(vkGetFenceStatus)                         \
  X(vkWaitForFences)                          \
  X(vkQueueSubmit)                            \
  X(vkQueueWaitIdle)

// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is a declarator.
#define TENSORLIFT_VULKAN_DECLARE(name) PFN_##name name = nullptr;

// The constructors throw `unavailable` if a function is missing.
struct InstanceApi {
  InstanceApi(PFN_vkGetInstanceProcAddr entry_point, VkInstance handle);

  PFN_vkGetInstanceProcAddr entry;
  VkInstance instance;
  TENSORLIFT_VULKAN_INSTANCE_FUNCTIONS(TENSORLIFT_VULKAN_DECLARE)
};

struct DeviceApi {
  DeviceApi(const InstanceApi& instance, VkDevice device, bool external_memory_host);

  TENSORLIFT_VULKAN_DEVICE_FUNCTIONS(TENSORLIFT_VULKAN_DECLARE)
  TENSORLIFT_VULKAN_DECLARE(vkGetMemoryHostPointerPropertiesEXT)  // Null without the extension.
};

#undef TENSORLIFT_VULKAN_DECLARE

// Throws `unavailable` if the system has no loader.
PFN_vkGetInstanceProcAddr system_loader();

// The library's own instance. The first call creates it, through `loader` if one is given. It is
// never destroyed, since that unloads the drivers. If it failed, every call throws `unavailable`.
const InstanceApi& own_instance(PFN_vkGetInstanceProcAddr loader = nullptr);

// Such as "VK_ERROR_DEVICE_LOST".
std::string describe(VkResult result);

// Throws `unavailable` for a failure.
void check_available(VkResult result);

// A structure of zeros, but for its type.
template <class Structure>
Structure blank(VkStructureType type) {
  Structure structure{};
  structure.sType = type;
  return structure;
}

// Asks `query` for a count, and then for the items.
template <class Item, class Query>
std::vector<Item> enumerate(const Query& query) {
  std::uint32_t count = 0;
  query(&count, static_cast<Item*>(nullptr));
  std::vector<Item> items(count);
  if (count != 0) query(&count, items.data());
  items.resize(count);
  return items;
}

}  // namespace tensorlift::vulkan
