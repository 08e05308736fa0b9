// The Vulkan back end.
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "base/fail.h"
#include "devices/backends.h"
#include "devices/vulkan/pool.h"
#include "devices/vulkan/slot.h"
#include "platform/process.h"
#include "tensorlift/vulkan.h"

namespace tensorlift {
namespace {

// A GPU checks nothing: it would overwrite a neighbouring tensor.
void check_range(std::uint64_t offset, std::uint64_t size_bytes, std::uint64_t within_bytes,
                 std::string_view what) {
  if (offset <= within_bytes && size_bytes <= within_bytes - offset) return;
  fail(ErrorKind::invalid_argument, "cannot copy {} bytes at offset {} of {} of {}", size_bytes,
       offset, what, within_bytes);
}

class VulkanDevice final : public Device {
 public:
  VulkanDevice(std::shared_ptr<vulkan::Pool> pool, const VulkanOptions& options, bool is_adopted)
      : pool_(std::move(pool)),
        // The caller may destroy a device of its own once the tensors are gone.
        staging_kind_(is_adopted ? "" : fmt::format("vulkan {}", fmt::ptr(pool_->context().get()))),
        writes_directly_(pool_->context()->adapter.unified && !options.force_staging) {}

  Caps caps() const override {
    return {.name = pool_->context()->adapter.name, .staging_kind = staging_kind_};
  }

  Buffer allocate(std::uint64_t size_bytes) override { return pool_->allocate(size_bytes); }

  std::unique_ptr<Staging> staging(std::size_t size_bytes) override {
    return std::make_unique<vulkan::Slot>(pool_->context(), size_bytes);
  }

  // Downloads always take the queue: unified memory may be uncached, and only a barrier shows the
  // host what a shader wrote.
  void submit(Staging& staging, Direction direction, std::span<const Copy> copies) override {
    vulkan::Slot& slot = slot_of(staging);
    slot.wait();
    const bool direct = writes_directly_ && direction == Direction::to_device;
    std::vector<Copy> queued;
    for (const Copy& copy : copies) {
      if (copy.size_bytes == 0) continue;
      const Buffer& buffer = *copy.buffer;
      if (buffer.handle == 0) fail(ErrorKind::invalid_argument, "a buffer has no VkBuffer");
      check_range(copy.buffer_offset, copy.size_bytes, buffer.size_bytes, "a buffer");
      check_range(copy.staging_offset, copy.size_bytes, slot.bytes().size(), "staging");
      if (std::byte* address = direct ? pool_->host_address(buffer.handle) : nullptr) {
        std::memcpy(address + buffer.offset_bytes + copy.buffer_offset,
                    &slot.bytes()[copy.staging_offset], copy.size_bytes);
      } else {
        queued.push_back(copy);
      }
    }
    if (!queued.empty()) slot.submit(direction, queued);
  }

  void wait(Staging& staging) override { slot_of(staging).wait(); }

  VulkanHandles handles() const {
    VulkanHandles shown = pool_->context()->handles;
    shown.owner = pool_;
    return shown;
  }

 private:
  vulkan::Slot& slot_of(Staging& staging) const {
    auto* slot = dynamic_cast<vulkan::Slot*>(&staging);
    if (slot == nullptr || slot->context().device != pool_->context()->device) {
      fail(ErrorKind::invalid_argument, "the staging belongs to another device");
    }
    return *slot;
  }

  std::shared_ptr<vulkan::Pool> pool_;
  std::string staging_kind_;
  bool writes_directly_;
};

// A VkBuffer means nothing to another VkDevice, so all who open a name share one while it lives.
std::shared_ptr<vulkan::Pool> shared_pool(int index) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<vulkan::Pool>> pools;
  static std::map<int, std::weak_ptr<vulkan::Context>> contexts;  // Kept slots outlive buffers.
  const std::scoped_lock lock(mutex);
  std::shared_ptr<vulkan::Pool> pool = pools[index].lock();
  if (!pool) {
    std::shared_ptr<vulkan::Context> context = contexts[index].lock();
    if (!context || !context->responds())
      contexts[index] = context = vulkan::Context::create(index);
    pools[index] = pool = std::make_shared<vulkan::Pool>(context, 0);
  }
  // A second VkDevice under the name would be handed the buffers of the first.
  pool->context()->check(VK_SUCCESS, "open it again until its buffers are dropped");
  return pool;
}

}  // namespace

std::vector<DeviceInfo> list_vulkan() {
  std::vector<DeviceInfo> devices;
  for (const vulkan::Adapter& adapter : vulkan::find_adapters(vulkan::own_instance())) {
    devices.push_back(
        {adapter.name, printable(adapter.properties.deviceName), adapter.capacity_bytes});
  }
  return devices;
}

std::shared_ptr<Device> open_vulkan(int index) {
  return open_vulkan_device(
      index, {.force_staging = environment_text("TENSORLIFT_VULKAN_STAGING") == "1"});
}

std::shared_ptr<Device> open_vulkan_device(int index, const VulkanOptions& options) {
  return std::make_shared<VulkanDevice>(shared_pool(index), options, false);
}

std::shared_ptr<Device> adopt_vulkan_device(const VulkanHandles& handles,
                                            const VulkanOptions& options,
                                            std::uint32_t buffer_usage) {
  return std::make_shared<VulkanDevice>(
      std::make_shared<vulkan::Pool>(vulkan::Context::adopt(handles), buffer_usage), options, true);
}

VulkanHandles vulkan_handles(const Device& device) {
  if (const auto* ours = dynamic_cast<const VulkanDevice*>(&device)) return ours->handles();
  fail(ErrorKind::invalid_argument, "{} is not a Vulkan device", quote(device.caps().name));
}

}  // namespace tensorlift
