#include "devices/vulkan/context.h"

#include <algorithm>

#include "base/fail.h"

namespace tensorlift::vulkan {
namespace {

void check_on(const Adapter& adapter, VkResult result, std::string_view action) {
  if (result == VK_SUCCESS) return;
  const bool full = result == VK_ERROR_OUT_OF_DEVICE_MEMORY ||
                    result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_TOO_MANY_OBJECTS;
  const char* fault = result == VK_ERROR_DEVICE_LOST ? "was lost" : "failed";
  fail(full ? ErrorKind::out_of_memory : ErrorKind::device, "{} {}: cannot {} ({})", adapter.name,
       full ? "is out of memory" : fault, action, describe(result));
}

VkDevice create_device(const InstanceApi& api, const Adapter& adapter) {
  const std::array priorities = {0.5F, 0.5F};
  auto transfer = blank<VkDeviceQueueCreateInfo>(VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO);
  transfer.queueFamilyIndex = adapter.transfer_queue.family;
  transfer.queueCount = adapter.transfer_queue.index + 1;
  transfer.pQueuePriorities = priorities.data();
  VkDeviceQueueCreateInfo compute = transfer;
  compute.queueFamilyIndex = adapter.compute_queue.family;
  const std::array queues = {transfer, compute};
  const char* const extension = VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME;
  auto info = blank<VkDeviceCreateInfo>(VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO);
  info.queueCreateInfoCount = transfer.queueFamilyIndex == compute.queueFamilyIndex ? 1 : 2;
  info.pQueueCreateInfos = queues.data();
  info.enabledExtensionCount = adapter.import_unit_bytes != 0 ? 1 : 0;
  info.ppEnabledExtensionNames = &extension;
  VkDevice device = nullptr;
  check_on(adapter, api.vkCreateDevice(adapter.handle, &info, nullptr, &device), "create a device");
  return device;
}

}  // namespace

std::shared_ptr<Context> Context::create(int index) {
  const InstanceApi& instance = own_instance();
  const std::vector<Adapter> adapters = find_adapters(instance);
  if (index < 0 || index >= std::ssize(adapters)) {
    fail(ErrorKind::unavailable, "the Vulkan drivers see {} device{}", adapters.size(),
         adapters.size() == 1 ? "" : "s");
  }
  const Adapter& chosen = adapters[static_cast<std::size_t>(index)];
  const std::shared_ptr<VkDevice_T> created(
      create_device(instance, chosen),
      [destroy = instance.vkDestroyDevice](VkDevice owned) { destroy(owned, nullptr); });
  const auto queue_at = [&](QueueIndex at) {
    VkQueue found = nullptr;
    instance.vkGetDeviceQueue(created.get(), at.family, at.index, &found);
    return found;
  };
  const VulkanHandles given{.instance = instance.instance,
                            .physical_device = chosen.handle,
                            .device = created.get(),
                            .queue = queue_at(chosen.compute_queue),
                            .queue_family = chosen.compute_queue.family,
                            .queue_mutex = std::make_shared<std::mutex>(),
                            .get_instance_proc_addr = reinterpret_cast<void*>(instance.entry),
                            .external_memory_host = chosen.import_unit_bytes != 0,
                            .owner = created};
  const bool shared = chosen.transfer_queue == chosen.compute_queue;
  return std::make_shared<Context>(
      instance, chosen, given,
      Queue{queue_at(chosen.transfer_queue), chosen.transfer_queue.family,
            shared ? given.queue_mutex : std::make_shared<std::mutex>(), shared});
}

std::shared_ptr<Context> Context::adopt(VulkanHandles given) {
  if (given.instance == nullptr || given.physical_device == nullptr || given.device == nullptr ||
      given.queue == nullptr) {
    fail(ErrorKind::invalid_argument,
         "to adopt a Vulkan device, give its instance, physical device, device and queue");
  }
  if (given.get_instance_proc_addr == nullptr) {
    given.get_instance_proc_addr = reinterpret_cast<void*>(system_loader());
  }
  if (!given.queue_mutex) given.queue_mutex = std::make_shared<std::mutex>();
  const InstanceApi instance(
      reinterpret_cast<PFN_vkGetInstanceProcAddr>(given.get_instance_proc_addr),
      static_cast<VkInstance>(given.instance));
  const std::vector<Adapter> adapters = find_adapters(instance);
  const auto chosen = std::ranges::find(
      adapters, static_cast<VkPhysicalDevice>(given.physical_device), &Adapter::handle);
  if (chosen == adapters.end()) {
    fail(ErrorKind::invalid_argument,
         "the physical device is not one of the instance's with Vulkan 1.1 and compute");
  }
  if (std::ranges::count(chosen->families, given.queue_family) == 0) {
    fail(ErrorKind::invalid_argument, "{} has no queue family {} that can copy", chosen->name,
         given.queue_family);
  }
  if (given.external_memory_host && chosen->import_unit_bytes == 0) {
    fail(ErrorKind::invalid_argument, "{} lacks VK_EXT_external_memory_host", chosen->name);
  }
  return std::make_shared<Context>(
      instance, *chosen, given,
      Queue{static_cast<VkQueue>(given.queue), given.queue_family, given.queue_mutex, true});
}

Context::Context(const InstanceApi& instance, Adapter chosen, VulkanHandles given, Queue copying)
    : handles(std::move(given)),
      adapter(std::move(chosen)),
      device(static_cast<VkDevice>(handles.device)),
      api(instance, device, handles.external_memory_host),
      queue(std::move(copying)) {}

bool Context::responds() {
  const std::scoped_lock lock(*queue.mutex);
  return !lost_ && api.vkQueueWaitIdle(queue.handle) == VK_SUCCESS;
}

void Context::check(VkResult result, std::string_view action) {
  if (result == VK_ERROR_DEVICE_LOST) lost_ = true;
  // A lost device may still report success, but its memory is undefined.
  check_on(adapter, lost_ ? VK_ERROR_DEVICE_LOST : result, action);
}

void Context::out_of_memory(std::uint64_t size_bytes, std::string_view reason) const {
  fail(ErrorKind::out_of_memory, "{} is out of memory: cannot allocate {} bytes ({})", adapter.name,
       size_bytes, reason);
}

VkDeviceMemory Context::allocate(const VkMemoryAllocateInfo& info) {
  const std::uint64_t size_bytes = info.allocationSize;
  {
    const std::scoped_lock lock(account_mutex_);
    const std::uint32_t heap = adapter.heap_of(info.memoryTypeIndex);
    const std::uint64_t heap_bytes = adapter.memory.memoryHeaps[heap].size;
    if (size_bytes > heap_bytes - used_bytes_[heap]) {
      out_of_memory(size_bytes,
                    fmt::format("{} of its heap's {} are taken", used_bytes_[heap], heap_bytes));
    }
    if (allocations_ == adapter.properties.limits.maxMemoryAllocationCount) {
      out_of_memory(size_bytes, fmt::format("it allows {} allocations", allocations_));
    }
    used_bytes_[heap] += size_bytes;
    ++allocations_;
  }
  VkDeviceMemory memory = VK_NULL_HANDLE;
  const VkResult result = api.vkAllocateMemory(device, &info, nullptr, &memory);
  if (result != VK_SUCCESS) {
    uncount(info.memoryTypeIndex, size_bytes);
    check(result, fmt::format("allocate {} bytes", size_bytes));
  }
  return memory;
}

void Context::release(VkDeviceMemory memory, std::uint32_t type,
                      std::uint64_t size_bytes) noexcept {
  api.vkFreeMemory(device, memory, nullptr);
  uncount(type, size_bytes);
}

void Context::uncount(std::uint32_t type, std::uint64_t size_bytes) noexcept {
  const std::scoped_lock lock(account_mutex_);
  used_bytes_[adapter.heap_of(type)] -= size_bytes;
  --allocations_;
}

}  // namespace tensorlift::vulkan
