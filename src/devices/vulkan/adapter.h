// What a physical device offers, and which of it the back end uses.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "devices/vulkan/api.h"

namespace tensorlift::vulkan {

struct QueueIndex {
  std::uint32_t family = 0;
  std::uint32_t index = 0;

  bool operator==(const QueueIndex&) const = default;
};

struct Adapter {
  VkPhysicalDevice handle = nullptr;
  std::string name;  // Such as "vulkan:0".
  VkPhysicalDeviceProperties properties{};
  VkPhysicalDeviceMemoryProperties memory{};
  bool unified = false;                 // Its memory is the host's.
  std::uint64_t capacity_bytes = 0;     // Of the heaps that `tensor_types` lie in.
  std::uint64_t largest_bytes = 0;      // Of one buffer with its memory.
  std::uint64_t import_unit_bytes = 0;  // Zero if it cannot import host memory.

  // Memory types, best first.
  std::vector<std::uint32_t> tensor_types;
  std::vector<std::uint32_t> staging_types;

  std::vector<std::uint32_t> families;  // The queue families that can copy.
  QueueIndex compute_queue;
  QueueIndex transfer_queue;  // The same one, if there is no other.

  bool type_has(std::uint32_t type, VkMemoryPropertyFlags flags) const {
    return (memory.memoryTypes[type].propertyFlags & flags) == flags;
  }

  std::uint32_t heap_of(std::uint32_t type) const { return memory.memoryTypes[type].heapIndex; }
};

// Those with Vulkan 1.1 and compute: discrete GPUs first, and software last. Throws `unavailable`
// if there is none.
std::vector<Adapter> find_adapters(const InstanceApi& api);

}  // namespace tensorlift::vulkan
