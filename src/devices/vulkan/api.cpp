#include "devices/vulkan/api.h"

#include <optional>

#include "base/fail.h"
#include "platform/library.h"

namespace tensorlift::vulkan {
namespace {

template <class Function>
Function required(PFN_vkVoidFunction found, const char* name) {
  if (found == nullptr) fail(ErrorKind::unavailable, "Vulkan is too old: it lacks {}", name);
  return reinterpret_cast<Function>(found);
}

// Takes the function from the `find` in scope.
#define TENSORLIFT_VULKAN_FIND(name) required<PFN_##name>(find(#name), #name)
#define TENSORLIFT_VULKAN_ASSIGN(name) name = TENSORLIFT_VULKAN_FIND(name);

InstanceApi create_instance(PFN_vkGetInstanceProcAddr loader) {
  const auto find = [&](const char* name) { return loader(nullptr, name); };
  auto application = blank<VkApplicationInfo>(VK_STRUCTURE_TYPE_APPLICATION_INFO);
  application.pEngineName = "tensorlift";
  application.apiVersion = VK_API_VERSION_1_3;  // The most that a user of the handles may use.
  auto info = blank<VkInstanceCreateInfo>(VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO);
  info.pApplicationInfo = &application;
  VkInstance instance = nullptr;
  const VkResult result = TENSORLIFT_VULKAN_FIND(vkCreateInstance)(&info, nullptr, &instance);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) {
    fail(ErrorKind::unavailable, "the Vulkan loader finds no driver for Vulkan 1.1 or later");
  }
  check_available(result);
  return {loader, instance};
}

}  // namespace

InstanceApi::InstanceApi(PFN_vkGetInstanceProcAddr entry_point, VkInstance handle)
    : entry(entry_point), instance(handle) {
  const auto find = [this](const char* name) { return entry(instance, name); };
  TENSORLIFT_VULKAN_INSTANCE_FUNCTIONS(TENSORLIFT_VULKAN_ASSIGN)
}

DeviceApi::DeviceApi(const InstanceApi& instance, VkDevice device, bool external_memory_host) {
  const auto find = [&](const char* name) { return instance.vkGetDeviceProcAddr(device, name); };
  TENSORLIFT_VULKAN_DEVICE_FUNCTIONS(TENSORLIFT_VULKAN_ASSIGN)
  if (external_memory_host) TENSORLIFT_VULKAN_ASSIGN(vkGetMemoryHostPointerPropertiesEXT)
}

#undef TENSORLIFT_VULKAN_ASSIGN
#undef TENSORLIFT_VULKAN_FIND

PFN_vkGetInstanceProcAddr system_loader() {
  try {
    return reinterpret_cast<PFN_vkGetInstanceProcAddr>(
        SharedLibrary(vulkan_loader_name()).symbol("vkGetInstanceProcAddr"));
  } catch (const Error& error) {
    fail(ErrorKind::unavailable, "the Vulkan loader did not load ({})", error.what());
  }
}

const InstanceApi& own_instance(PFN_vkGetInstanceProcAddr loader) {
  static std::string failure;
  static const auto api = [&]() -> std::optional<InstanceApi> {
    try {
      return create_instance(loader != nullptr ? loader : system_loader());
    } catch (const Error& error) {
      failure = error.what();
      return std::nullopt;
    }
  }();
  if (!api) fail(ErrorKind::unavailable, "{}", failure);
  return *api;
}

std::string describe(VkResult result) {
  switch (result) {
#define TENSORLIFT_VULKAN_NAME(code) \
  case code: return #code;
    TENSORLIFT_VULKAN_NAME(VK_ERROR_OUT_OF_HOST_MEMORY)
    TENSORLIFT_VULKAN_NAME(VK_ERROR_OUT_OF_DEVICE_MEMORY)
    TENSORLIFT_VULKAN_NAME(VK_ERROR_INITIALIZATION_FAILED)
    TENSORLIFT_VULKAN_NAME(VK_ERROR_DEVICE_LOST)
    TENSORLIFT_VULKAN_NAME(VK_ERROR_MEMORY_MAP_FAILED)
    TENSORLIFT_VULKAN_NAME(VK_ERROR_LAYER_NOT_PRESENT)
    TENSORLIFT_VULKAN_NAME(VK_ERROR_TOO_MANY_OBJECTS)
    TENSORLIFT_VULKAN_NAME(VK_ERROR_UNKNOWN)
#undef TENSORLIFT_VULKAN_NAME
    default: return fmt::format("VkResult {}", static_cast<int>(result));
  }
}

void check_available(VkResult result) {
  if (result < VK_SUCCESS) fail(ErrorKind::unavailable, "Vulkan answers {}", describe(result));
}

}  // namespace tensorlift::vulkan
