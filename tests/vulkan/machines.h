// The hardware that lavapipe is dressed up as, and an application with a device of its own.
#pragma once

#include "devices/vulkan/api.h"
#include "driver.h"
#include "support/conformance.h"
#include "tensorlift/vulkan.h"

namespace tensorlift::test {

inline constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
inline constexpr VkMemoryPropertyFlags kVisible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT;
inline constexpr VkMemoryPropertyFlags kMapped = kVisible | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
inline constexpr VkMemoryPropertyFlags kCached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
inline constexpr VkQueueFlags kCopies = VK_QUEUE_TRANSFER_BIT | VK_QUEUE_SPARSE_BINDING_BIT;
inline constexpr VkQueueFlags kComputes = kCopies | VK_QUEUE_COMPUTE_BIT;

inline VkQueueFamilyProperties family(VkQueueFlags flags, std::uint32_t count = 1) {
  return {flags, count, 0, {}};
}

// Heap 0 is the GPU's, and type 2 the one for tensors. Type 4 suits staging. Family 2 only copies.
inline Hardware& be_discrete() {
  if (driver.hardware) return *driver.hardware;
  if (software_device() == nullptr) throw Error(ErrorKind::unavailable, "lavapipe is absent");
  VkPhysicalDeviceProperties gpu{};
  real_vulkan().vkGetPhysicalDeviceProperties(software_device(), &gpu);
  gpu.deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  gpu.limits.maxMemoryAllocationCount = 4096;
  gpu.limits.minStorageBufferOffsetAlignment = 256;
  constexpr VkQueueFlags kDecodesVideo = 0x20;
  return driver.hardware.emplace(Hardware{
      .adapters = {gpu},
      .types = {{0, 1}, {kLocal | kMapped, 0}, {kLocal, 0}, {kMapped, 1}, {kMapped | kCached, 1}},
      .heaps = {1536 * kMiB, 2048 * kMiB},
      .families = {family(kComputes | VK_QUEUE_GRAPHICS_BIT, 4), family(kCopies | kDecodesVideo),
                   family(kCopies), family(kComputes), family(kDecodesVideo)}});
}

// As in a phone: its only cached memory is not coherent, and it cannot import any.
inline Hardware& be_integrated() {
  Hardware& hardware = be_discrete();
  hardware.adapters[0].deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  hardware.types = {{kLocal, 0}, {kLocal | kMapped, 0}, {kLocal | kVisible | kCached, 0}};
  hardware.heaps = {1024 * kMiB};
  hardware.families = {family(VK_QUEUE_GRAPHICS_BIT | VK_QUEUE_COMPUTE_BIT, 2)};
  hardware.imports = false;
  return hardware;
}

// A function of the real loader.
#define TENSORLIFT_VK(name) \
  reinterpret_cast<PFN_##name>(real_vulkan().entry(real_vulkan().instance, #name))

// A device on the adapter of "vulkan:0", with buffer addresses and no extension.
VulkanHandles application_device();

// As in the conformance suite, a test of these skips or fails where its device is absent.

// `device` is "vulkan:0", with the staging path forced.
class Vulkan : public Conformance {};

// `device` has adopted `application_device()`.
class Application : public Conformance {};

// The test adjusts the hardware, and then opens it.
class Simulated : public Conformance {
 protected:
  void open() { device = open_vulkan_device(0); }

  static const DeviceMemory& only_memory() {
    EXPECT_EQ(driver.memory.size(), 1U);
    return driver.memory.begin()->second;
  }
};

inline LoadOptions loading_onto(const std::shared_ptr<Device>& device) {
  return {.map_location = "vulkan:0", .open_device = [device](auto) { return device; }};
}

}  // namespace tensorlift::test
