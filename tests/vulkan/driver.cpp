#include "driver.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <mutex>
#include <span>
#include <type_traits>

namespace tensorlift::test {
namespace {

using vulkan::blank;

#define TENSORLIFT_DEVICE_FUNCTIONS(X) \
  TENSORLIFT_VULKAN_DEVICE_FUNCTIONS(X) X(vkGetMemoryHostPointerPropertiesEXT)
#define TENSORLIFT_ALL_FUNCTIONS(X) \
  TENSORLIFT_VULKAN_INSTANCE_FUNCTIONS(X) TENSORLIFT_DEVICE_FUNCTIONS(X) X(vkDeviceWaitIdle)

struct Table {
// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is a declarator.
#define TENSORLIFT_MEMBER(name) PFN_##name name;
  TENSORLIFT_ALL_FUNCTIONS(TENSORLIFT_MEMBER)
};

Table real;
Table hooks;
VkDevice newest_device;
std::mutex driver_mutex;

// What an invented adapter or memory type really is.
VkPhysicalDevice actual(VkPhysicalDevice gpu) {
  return driver.hardware ? software_device() : gpu;
}

std::uint32_t actual(std::uint32_t index) {
  return driver.hardware ? 0 : index;
}

template <class Item>
void answer(const std::vector<Item>& items, std::uint32_t* count, Item* out) {
  *count = static_cast<std::uint32_t>(items.size());
  if (out != nullptr) std::ranges::copy(items, out);
}

void hook_adapters() {
  hooks.vkEnumeratePhysicalDevices = [](VkInstance instance, auto* count, auto* out) {
    if (!driver.hardware) return real.vkEnumeratePhysicalDevices(instance, count, out);
    std::vector<VkPhysicalDevice> gpus;
    for (auto& adapter : driver.hardware->adapters) {
      gpus.push_back(reinterpret_cast<VkPhysicalDevice>(&adapter));
    }
    answer(gpus, count, out);
    return VK_SUCCESS;
  };
  hooks.vkGetPhysicalDeviceProperties = [](VkPhysicalDevice gpu, auto* out) {
    if (!driver.hardware) return real.vkGetPhysicalDeviceProperties(gpu, out);
    *out = *reinterpret_cast<VkPhysicalDeviceProperties*>(gpu);
  };
  hooks.vkEnumerateDeviceExtensionProperties = [](VkPhysicalDevice gpu, auto... rest) {
    return real.vkEnumerateDeviceExtensionProperties(actual(gpu), rest...);
  };
  hooks.vkGetPhysicalDeviceProperties2 = [](VkPhysicalDevice gpu,
                                            VkPhysicalDeviceProperties2* out) {
    real.vkGetPhysicalDeviceProperties2(actual(gpu), out);
    if (!driver.hardware) return;
    for (void* part = out->pNext; part != nullptr;) {
      const auto* header = static_cast<VkBaseOutStructure*>(part);
      if (header->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES) {
        static_cast<VkPhysicalDeviceMaintenance3Properties*>(part)->maxMemoryAllocationSize =
            driver.hardware->largest_allocation;
      } else if (header->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_4_PROPERTIES) {
        static_cast<VkPhysicalDeviceMaintenance4Properties*>(part)->maxBufferSize =
            driver.hardware->largest_buffer;
      } else if (!driver.hardware->imports) {
        static_cast<VkPhysicalDeviceExternalMemoryHostPropertiesEXT*>(part)
            ->minImportedHostPointerAlignment = 0;
      }
      part = header->pNext;
    }
  };
  hooks.vkGetPhysicalDeviceMemoryProperties = [](auto gpu, VkPhysicalDeviceMemoryProperties* out) {
    if (!driver.hardware) return real.vkGetPhysicalDeviceMemoryProperties(gpu, out);
    answer(driver.hardware->types, &out->memoryTypeCount, out->memoryTypes);
    out->memoryHeapCount = 0;
    for (auto size : driver.hardware->heaps) out->memoryHeaps[out->memoryHeapCount++] = {size, 0};
  };
  hooks.vkGetPhysicalDeviceQueueFamilyProperties = [](auto gpu, auto* count, auto* out) {
    if (!driver.hardware) return real.vkGetPhysicalDeviceQueueFamilyProperties(gpu, count, out);
    answer(driver.hardware->families, count, out);
  };
}

void hook_queues() {
  hooks.vkCreateDevice = [](auto gpu, const VkDeviceCreateInfo* given, auto host, VkDevice* out) {
    driver.queues.clear();
    for (const auto& queue : std::span(given->pQueueCreateInfos, given->queueCreateInfoCount)) {
      driver.queues.emplace_back(queue.queueFamilyIndex, queue.queueCount);
    }
    VkDeviceCreateInfo info = *given;
    VkDeviceQueueCreateInfo queue = *info.pQueueCreateInfos;
    if (driver.hardware) {
      queue.queueFamilyIndex = 0;
      queue.queueCount = info.queueCreateInfoCount = 1;
      info.pQueueCreateInfos = &queue;
    }
    const VkResult result = real.vkCreateDevice(actual(gpu), &info, host, out);
    if (result == VK_SUCCESS) ++driver.devices;
    newest_device = *out;
    return result;
  };
  hooks.vkDestroyDevice = [](auto... arguments) {
    --driver.devices;
    real.vkDestroyDevice(arguments...);
  };
  hooks.vkGetDeviceQueue = [](auto device, auto family, auto index, auto* out) {
    real.vkGetDeviceQueue(device, actual(family), actual(index), out);
  };
  hooks.vkCreateCommandPool = [](auto device, const VkCommandPoolCreateInfo* given, auto... rest) {
    const std::scoped_lock lock(driver_mutex);
    VkCommandPoolCreateInfo info = *given;
    info.queueFamilyIndex = actual(driver.command_family = info.queueFamilyIndex);
    return real.vkCreateCommandPool(device, &info, rest...);
  };
  // Layers from before March 2024 forget a wait that ends during another thread's submission, and
  // then report a hazard (KhronosGroup/Vulkan-ValidationLayers#7250). They see one at a time.
  hooks.vkQueueSubmit = [](auto... arguments) {
    const std::scoped_lock lock(driver_mutex);
    ++driver.submits;
    return real.vkQueueSubmit(arguments...);
  };
  hooks.vkWaitForFences = [](auto... arguments) {
    const std::scoped_lock lock(driver_mutex);
    return real.vkWaitForFences(arguments...);
  };
}

void hook_memory() {
  hooks.vkCreateBuffer = [](auto device, const VkBufferCreateInfo* given, auto... rest) {
    const std::scoped_lock lock(driver_mutex);
    VkBufferCreateInfo info = *given;
    if ((info.usage & VK_BUFFER_USAGE_STORAGE_BUFFER_BIT) != 0) {
      const bool shared = info.sharingMode == VK_SHARING_MODE_CONCURRENT;
      driver.buffer_families.assign(
          info.pQueueFamilyIndices,
          info.pQueueFamilyIndices + (shared ? info.queueFamilyIndexCount : 0));
    }
    if (driver.hardware) info.sharingMode = VK_SHARING_MODE_EXCLUSIVE;
    return real.vkCreateBuffer(device, &info, rest...);
  };
  hooks.vkGetBufferMemoryRequirements = [](auto device, auto buffer, VkMemoryRequirements* out) {
    real.vkGetBufferMemoryRequirements(device, buffer, out);
    if (driver.hardware) out->memoryTypeBits = ~0U;
  };
  hooks.vkGetMemoryHostPointerPropertiesEXT = [](auto device, auto kind, auto pages, auto* out) {
    const VkResult result = real.vkGetMemoryHostPointerPropertiesEXT(device, kind, pages, out);
    if (driver.hardware) out->memoryTypeBits = ~0U;
    return result;
  };
  hooks.vkAllocateMemory = [](auto device, const VkMemoryAllocateInfo* given, auto host,
                              auto* out) {
    const std::scoped_lock lock(driver_mutex);
    VkMemoryAllocateInfo info = *given;
    info.memoryTypeIndex = actual(info.memoryTypeIndex);
    const VkResult result = real.vkAllocateMemory(device, &info, host, out);
    if (result != VK_SUCCESS) return result;
    const auto* next = static_cast<const VkBaseInStructure*>(info.pNext);
    driver.memory[*out] = {
        info.allocationSize, given->memoryTypeIndex,
        next != nullptr && next->sType == VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT};
    driver.peak_bytes = std::max(driver.peak_bytes, driver.held_bytes());
    return result;
  };
  hooks.vkFreeMemory = [](auto device, auto memory, auto host) {
    const std::scoped_lock lock(driver_mutex);
    driver.memory.erase(memory);
    real.vkFreeMemory(device, memory, host);
  };
}

void hook_mappings() {
  hooks.vkMapMemory = [](auto device, auto handle, auto offset, auto size, auto flags, void** out) {
    const std::scoped_lock lock(driver_mutex);
    const VkResult result = real.vkMapMemory(device, handle, offset, size, flags, out);
    if (!driver.hardware) return result;
    DeviceMemory& memory = driver.memory.at(handle);
    const VkMemoryPropertyFlags has = driver.hardware->types[memory.type].propertyFlags;
    EXPECT_NE(has & VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT, 0U);
    if ((has & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT) != 0) return result;
    memory.mapping = static_cast<std::byte*>(*out);
    memory.copy.resize(memory.size_bytes);
    *out = memory.copy.data();
    return result;
  };
  hooks.vkFlushMappedMemoryRanges = [](auto device, auto count, auto* range) {
    const std::scoped_lock lock(driver_mutex);
    DeviceMemory& memory = driver.memory.at(range->memory);
    std::ranges::copy(memory.copy, memory.mapping);
    return real.vkFlushMappedMemoryRanges(device, count, range);
  };
  hooks.vkInvalidateMappedMemoryRanges = [](auto device, auto count, auto* range) {
    const std::scoped_lock lock(driver_mutex);
    DeviceMemory& memory = driver.memory.at(range->memory);
    std::copy_n(memory.mapping, memory.copy.size(), memory.copy.data());
    return real.vkInvalidateMappedMemoryRanges(device, count, range);
  };
}

template <class Result, class... Arguments>
Result call(const char* name, Result (*function)(Arguments...),
            std::type_identity_t<Arguments>... arguments) {
  if constexpr (std::is_same_v<Result, VkResult>) {
    const VkResult result = driver.interfere ? driver.interfere(name) : VK_SUCCESS;
    // Nothing counts as in use on a lost device. The layers must see it so too.
    if (result == VK_ERROR_DEVICE_LOST) real.vkDeviceWaitIdle(newest_device);
    if (result != VK_SUCCESS) return result;
  }
  return function(arguments...);
}

PFN_vkVoidFunction device_function(VkDevice /*device*/, const char* name) {
#define TENSORLIFT_INTERFERED(function)                \
  if (std::string_view(name) == #function) {           \
    const PFN_##function hook = [](auto... all) {      \
      return call(#function, hooks.function, all...);  \
    };                                                 \
    return reinterpret_cast<PFN_vkVoidFunction>(hook); \
  }
  TENSORLIFT_DEVICE_FUNCTIONS(TENSORLIFT_INTERFERED)
  return nullptr;
}

VkBool32 on_message(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/,
                    VkDebugUtilsMessageTypeFlagsEXT /*types*/,
                    const VkDebugUtilsMessengerCallbackDataEXT* data, void* /*user*/) {
  if (driver.expected_messages == nullptr) {
    ADD_FAILURE() << data->pMessage;
  } else {
    driver.expected_messages->emplace_back(data->pMessage);
  }
  return VK_FALSE;
}

void listen(VkInstance instance) {
  auto info = blank<VkDebugUtilsMessengerCreateInfoEXT>(
      VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT);
  info.messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT |
                         VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT;
  info.messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_GENERAL_BIT_EXT |
                     VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT |
                     VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT;
  info.pfnUserCallback = on_message;
  static VkDebugUtilsMessengerEXT messenger;
  const auto create = reinterpret_cast<PFN_vkCreateDebugUtilsMessengerEXT>(
      vulkan::system_loader()(instance, "vkCreateDebugUtilsMessengerEXT"));
  vulkan::check_available(create(instance, &info, nullptr, &messenger));
}

VkResult create_instance(const VkInstanceCreateInfo* given, const VkAllocationCallbacks* host,
                         VkInstance* out) {
  const PFN_vkGetInstanceProcAddr find = vulkan::system_loader();
  const char* const layer = "VK_LAYER_KHRONOS_validation";
  const char* const extension = VK_EXT_DEBUG_UTILS_EXTENSION_NAME;
  VkInstanceCreateInfo info = *given;
  info.enabledLayerCount = info.enabledExtensionCount = 1;
  info.ppEnabledLayerNames = &layer;
  info.ppEnabledExtensionNames = &extension;
  const VkResult result =
      reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"))(&info, host, out);
  if (result != VK_SUCCESS) return result;
  listen(*out);
#define TENSORLIFT_LOOK_UP(name) real.name = reinterpret_cast<PFN_##name>(find(*out, #name));
  TENSORLIFT_ALL_FUNCTIONS(TENSORLIFT_LOOK_UP)
  hooks = real;
  hooks.vkGetDeviceProcAddr = device_function;
  hook_adapters();
  hook_queues();
  hook_memory();
  hook_mappings();
  return result;
}

PFN_vkVoidFunction instance_function(VkInstance instance, const char* name) {
  const std::string_view wanted = name;
  if (wanted == "vkCreateInstance") return reinterpret_cast<PFN_vkVoidFunction>(create_instance);
#define TENSORLIFT_HOOKED(function) \
  if (wanted == #function) return reinterpret_cast<PFN_vkVoidFunction>(hooks.function);
  TENSORLIFT_VULKAN_INSTANCE_FUNCTIONS(TENSORLIFT_HOOKED)
  return vulkan::system_loader()(instance, name);
}

}  // namespace

std::uint64_t Driver::held_bytes() const {
  std::uint64_t sum = 0;
  for (const auto& [handle, each] : memory) sum += each.size_bytes;
  return sum;
}

void install_driver() {
  vulkan::own_instance(instance_function);
}

const vulkan::InstanceApi& real_vulkan() {
  static const vulkan::InstanceApi api(vulkan::system_loader(), vulkan::own_instance().instance);
  return api;
}

VkPhysicalDevice software_device() {
  const vulkan::InstanceApi& api = real_vulkan();
  const auto gpus = vulkan::enumerate<VkPhysicalDevice>([&](auto* count, auto* items) {
    api.vkEnumeratePhysicalDevices(api.instance, count, items);
  });
  for (VkPhysicalDevice gpu : gpus) {
    VkPhysicalDeviceProperties properties{};
    api.vkGetPhysicalDeviceProperties(gpu, &properties);
    if (properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU) return gpu;
  }
  return nullptr;
}

}  // namespace tensorlift::test
