// One VkDeviceMemory, and the one VkBuffer that covers it.
#pragma once

#include <cstddef>
#include <span>

#include "devices/vulkan/context.h"

namespace tensorlift::vulkan {

inline constexpr VkBufferUsageFlags kCopyUsage =
    VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;

struct Request {
  std::uint64_t size_bytes = 0;
  VkBufferUsageFlags usage = kCopyUsage;
  std::span<const std::uint32_t> types{};  // It takes the first that has room.
  bool every_family = false;               // Otherwise only the library's queue may use it.
  void* host_pages = nullptr;              // To import, rather than allocate. They must outlive it.
};

// It must not outlive the context.
class Allocation {
 public:
  Allocation(Context& context, const Request& request);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  VkBuffer buffer() const { return buffer_.get(); }

  bool is_coherent() const;

  // Call it at most once. The address holds for as long as the allocation.
  std::byte* map();

  // For memory that is not coherent: the first before the device's access, the second after it.
  void flush();
  void invalidate();

 private:
  void allocate(const Request& request);
  VkMappedMemoryRange whole_range() const;

  Context& context_;
  Owned<VkBuffer> buffer_;
  VkDeviceMemory memory_ = VK_NULL_HANDLE;
  std::uint32_t type_ = 0;
  std::uint64_t memory_bytes_ = 0;
};

}  // namespace tensorlift::vulkan
