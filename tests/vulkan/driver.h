// Stands between the library and the system's Vulkan loader. It turns the validation layers on,
// watches the calls, can fail any of them, and can dress lavapipe up as other hardware.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "devices/vulkan/api.h"

namespace tensorlift::test {

// What to report in place of the software device. All of its queues and memory types are really
// that device's only ones.
struct Hardware {
  std::vector<VkPhysicalDeviceProperties> adapters;
  std::vector<VkMemoryType> types;
  std::vector<VkDeviceSize> heaps;
  std::vector<VkQueueFamilyProperties> families;
  std::uint64_t largest_allocation = std::uint64_t{1} << 31;
  std::uint64_t largest_buffer = std::uint64_t{1} << 31;
  bool imports = true;
};

struct DeviceMemory {
  std::uint64_t size_bytes = 0;
  std::uint32_t type = 0;
  bool imported = false;
  // Memory that is not coherent is mapped as a copy, which only flushes and invalidations update.
  std::vector<std::byte> copy{};
  std::byte* mapping = nullptr;
};

// Each test starts with a new one.
struct Driver {
  std::optional<Hardware> hardware;
  // Takes the name of a device function. Unless it returns VK_SUCCESS, that is the call's result.
  std::function<VkResult(std::string_view)> interfere;
  std::vector<std::string>* expected_messages = nullptr;  // Otherwise a message fails the test.

  int devices = 0;
  int submits = 0;
  std::map<VkDeviceMemory, DeviceMemory> memory;
  std::uint64_t peak_bytes = 0;
  std::vector<std::uint32_t> buffer_families;                   // Of the last storage buffer.
  std::uint32_t command_family = 0;                             // Of the last command pool.
  std::vector<std::pair<std::uint32_t, std::uint32_t>> queues;  // Families, and how many of each.

  std::uint64_t held_bytes() const;
};

inline Driver driver;

// Creates the library's instance through the stand-in.
void install_driver();

// Vulkan itself, with validation and without the stand-in.
const vulkan::InstanceApi& real_vulkan();

// Null if there is none.
VkPhysicalDevice software_device();

}  // namespace tensorlift::test
