// Loading onto a Vulkan device that you use too. `open_device("vulkan:N")` needs none of this.
//
// A Buffer is a range of a VkBuffer, which other tensors may share. Every queue family can use the
// library's buffers with no transfer of ownership, and work submitted after a load has returned
// sees the data with no barrier. Finish your work on a Buffer before you drop it or copy into it.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

#include "tensorlift/device.h"

namespace tensorlift {

// A device of Vulkan 1.1 or later, and one of its queues.
struct VulkanHandles {
  void* instance = nullptr;         // VkInstance, created for Vulkan 1.1 or later.
  void* physical_device = nullptr;  // VkPhysicalDevice.
  void* device = nullptr;           // VkDevice.
  void* queue = nullptr;            // VkQueue.
  std::uint32_t queue_family = 0;
  // Whoever uses the queue holds this meanwhile. Null: only the library uses the queue.
  std::shared_ptr<std::mutex> queue_mutex{};
  void* get_instance_proc_addr = nullptr;  // Null: that of the system's loader.
  bool external_memory_host = false;       // VK_EXT_external_memory_host is enabled.
  // Held until the library has no object left on the device. If it is empty, keep the device alive
  // for as long as the Device or any of its buffers.
  std::shared_ptr<void> owner{};
};

struct VulkanOptions {
  bool force_staging = false;  // Upload through the queue, even to unified memory.
};

// Opens "vulkan:`index`". All that is open under one name shares one VkDevice.
std::shared_ptr<Device> open_vulkan_device(int index, const VulkanOptions& options = {});

// Works on your device. The queue must support transfer, compute or graphics, and copies on it run
// after what you submitted to it earlier. `buffer_usage` adds VkBufferUsageFlags to those of the
// library's buffers: storage, and both directions of transfer. Throws `invalid_argument`.
std::shared_ptr<Device> adopt_vulkan_device(const VulkanHandles& handles,
                                            const VulkanOptions& options = {},
                                            std::uint32_t buffer_usage = 0);

// The handles behind `device`, with `owner` and `queue_mutex` set. If the library created it, the
// queue supports compute. Throws `invalid_argument` for a device of another back end.
VulkanHandles vulkan_handles(const Device& device);

}  // namespace tensorlift
