// A logical device, created or adopted: its queue, its errors, and the account of its memory.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string_view>

#include "devices/vulkan/adapter.h"
#include "tensorlift/vulkan.h"

namespace tensorlift::vulkan {

// Destroys an object of a device.
template <class Handle>
class Owned {
 public:
  using Destroy = void(VKAPI_PTR*)(VkDevice, Handle, const VkAllocationCallbacks*);

  Owned(VkDevice device, Destroy destroy, Handle handle)
      : device_(device), destroy_(destroy), handle_(handle) {}

  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;

  ~Owned() { destroy_(device_, handle_, nullptr); }

  Handle get() const { return handle_; }

 private:
  VkDevice device_;
  Destroy destroy_;
  Handle handle_;
};

struct Queue {
  VkQueue handle;
  std::uint32_t family;
  std::shared_ptr<std::mutex> mutex;
  bool shared;  // The caller may have work on it.
};

// Any thread may call any method.
class Context {
 public:
  static std::shared_ptr<Context> create(int index);
  static std::shared_ptr<Context> adopt(VulkanHandles given);

  Context(const InstanceApi& instance, Adapter chosen, VulkanHandles given, Queue copying);

  // Throws for a failure. After a lost device, it throws for a success too.
  void check(VkResult result, std::string_view action);

  bool is_lost() const { return lost_; }

  // Also notices a loss that only the program's own calls have met. It waits for the queue.
  bool responds();

  [[noreturn]] void out_of_memory(std::uint64_t size_bytes, std::string_view reason) const;

  template <class Handle, class Create, class Info>
  Owned<Handle> make(Create create_object, typename Owned<Handle>::Destroy destroy,
                     const Info& info, std::string_view action) {
    Handle handle = VK_NULL_HANDLE;
    const VkResult result = create_object(device, &info, nullptr, &handle);
    if (result != VK_SUCCESS) check(result, action);
    return {device, destroy, handle};
  }

  // Keeps within the device's limits, which drivers need not enforce.
  VkDeviceMemory allocate(const VkMemoryAllocateInfo& info);
  void release(VkDeviceMemory memory, std::uint32_t type, std::uint64_t size_bytes) noexcept;

  const VulkanHandles handles;  // As the caller sees them.
  const Adapter adapter;
  VkDevice device;
  const DeviceApi api;
  const Queue queue;  // For the library's copies.

 private:
  void uncount(std::uint32_t type, std::uint64_t size_bytes) noexcept;

  std::atomic<bool> lost_ = false;
  std::mutex account_mutex_;
  std::uint32_t allocations_ = 0;
  std::array<std::uint64_t, VK_MAX_MEMORY_HEAPS> used_bytes_{};
};

}  // namespace tensorlift::vulkan
