#include "devices/vulkan/slot.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "base/bytes.h"
#include "tensorlift/source.h"

namespace tensorlift::vulkan {
namespace {

constexpr std::uint64_t kWaitStepNanoseconds = 200'000'000;

Owned<VkCommandPool> create_command_pool(Context& context) {
  auto info = blank<VkCommandPoolCreateInfo>(VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO);
  info.flags = VK_COMMAND_POOL_CREATE_TRANSIENT_BIT;
  info.queueFamilyIndex = context.queue.family;
  return context.make<VkCommandPool>(context.api.vkCreateCommandPool,
                                     context.api.vkDestroyCommandPool, info,
                                     "create a command pool");
}

Owned<VkFence> create_fence(Context& context) {
  return context.make<VkFence>(context.api.vkCreateFence, context.api.vkDestroyFence,
                               blank<VkFenceCreateInfo>(VK_STRUCTURE_TYPE_FENCE_CREATE_INFO),
                               "create a fence");
}

std::size_t bytes_to_boundary(const std::byte* address, std::uint64_t unit) {
  const auto value = reinterpret_cast<std::uintptr_t>(address);
  return round_up(value, unit) - value;
}

}  // namespace

Slot::Slot(std::shared_ptr<Context> context, std::size_t size_bytes)
    : context_(std::move(context)),
      command_pool_(create_command_pool(*context_)),
      fence_(create_fence(*context_)) {
  auto info = blank<VkCommandBufferAllocateInfo>(VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO);
  info.commandPool = command_pool_.get();
  info.commandBufferCount = 1;
  context_->check(context_->api.vkAllocateCommandBuffers(context_->device, &info, &commands_),
                  "allocate a command buffer");
  if (size_bytes > kMaxSize) context_->out_of_memory(size_bytes, "no host has that much");
  const std::size_t paged_bytes = round_up(std::max<std::size_t>(size_bytes, 1), kDirectAlignment);
  if (!import_pages(paged_bytes)) allocate_mapped(paged_bytes);
}

Slot::~Slot() {
  const VkResult result = in_flight_ ? finish() : VK_SUCCESS;
  if (result == VK_SUCCESS || result == VK_ERROR_DEVICE_LOST) return;
  // The wait itself failed, and the copy may still be using the memory.
  const std::scoped_lock lock(*context_->queue.mutex);
  context_->api.vkQueueWaitIdle(context_->queue.handle);
}

// The kernel may refuse direct I/O into a driver's memory, but not into ordinary pages.
bool Slot::import_pages(std::size_t size_bytes) {
  if (!context_->handles.external_memory_host) return false;
  const Adapter& adapter = context_->adapter;
  std::vector<std::uint32_t> types = adapter.staging_types;
  std::erase_if(types, [&](std::uint32_t type) {
    return !adapter.type_has(type, VK_MEMORY_PROPERTY_HOST_COHERENT_BIT);
  });
  bytes_ = pages_.emplace(round_up(size_bytes, adapter.import_unit_bytes)).bytes();
  try {
    if (bytes_to_boundary(bytes_.data(), adapter.import_unit_bytes) == 0) {
      memory_ = std::make_unique<Allocation>(
          *context_,
          Request{.size_bytes = bytes_.size(), .types = types, .host_pages = bytes_.data()});
      return true;
    }
  } catch (const Error&) {
    // Drivers may refuse any import, with any code: pinning has limits of its own.
    if (context_->is_lost()) throw;
  }
  pages_.reset();
  return false;
}

void Slot::allocate_mapped(std::size_t size_bytes) {
  // A mapping nearly always starts on a page, but need only be aligned to 64 bytes.
  for (const std::size_t spare_bytes : {std::size_t{0}, std::size_t{kDirectAlignment}}) {
    memory_.reset();
    memory_ = std::make_unique<Allocation>(
        *context_,
        Request{.size_bytes = size_bytes + spare_bytes, .types = context_->adapter.staging_types});
    std::byte* const address = memory_->map();
    lead_bytes_ = bytes_to_boundary(address, kDirectAlignment);
    bytes_ = {address + lead_bytes_, size_bytes};
    if (lead_bytes_ <= spare_bytes) return;
  }
}

void Slot::submit(Direction direction, std::span<const Copy> copies) {
  Context& context = *context_;
  // Before a download too: invalidating would lose what the host wrote beside its ranges.
  memory_->flush();
  record(direction, copies);
  VkFence fence = fence_.get();
  context.check(context.api.vkResetFences(context.device, 1, &fence), "reset a fence");
  auto info = blank<VkSubmitInfo>(VK_STRUCTURE_TYPE_SUBMIT_INFO);
  info.commandBufferCount = 1;
  info.pCommandBuffers = &commands_;
  const std::scoped_lock lock(*context.queue.mutex);
  const VkResult result = context.api.vkQueueSubmit(context.queue.handle, 1, &info, fence);
  // After any other failure, nothing was submitted.
  if (result == VK_SUCCESS || result == VK_ERROR_DEVICE_LOST) in_flight_ = direction;
  context.check(result, "start a copy");
}

void Slot::record(Direction direction, std::span<const Copy> copies) {
  const DeviceApi& api = context_->api;
  context_->check(api.vkResetCommandPool(context_->device, command_pool_.get(), 0),
                  "reset a command pool");
  auto begin = blank<VkCommandBufferBeginInfo>(VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO);
  begin.flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT;
  context_->check(api.vkBeginCommandBuffer(commands_, &begin), "record a copy");
  // On a queue of the library's own, nothing holds one upload back for another.
  if (context_->queue.shared) {
    barrier(VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, VK_ACCESS_MEMORY_WRITE_BIT,
            VK_PIPELINE_STAGE_TRANSFER_BIT,
            VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT);
  }
  std::vector<VkBufferCopy> regions;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const Copy& copy = copies[i];
    regions.push_back({lead_bytes_ + copy.staging_offset,
                       copy.buffer->offset_bytes + copy.buffer_offset, copy.size_bytes});
    if (direction == Direction::to_host) {
      std::swap(regions.back().srcOffset, regions.back().dstOffset);
    }
    if (i + 1 < copies.size() && copies[i + 1].buffer->handle == copy.buffer->handle) continue;
    VkBuffer from = memory_->buffer();
    auto to = std::bit_cast<VkBuffer>(copy.buffer->handle);
    if (direction == Direction::to_host) std::swap(from, to);
    api.vkCmdCopyBuffer(commands_, from, to, static_cast<std::uint32_t>(regions.size()),
                        regions.data());
    regions.clear();
  }
  // The fence makes the writes available on the device, and any later vkQueueSubmit makes them
  // visible there. Only the host, which also writes unified memory, needs a barrier.
  if (direction == Direction::to_host || context_->adapter.unified) {
    barrier(VK_PIPELINE_STAGE_TRANSFER_BIT, VK_ACCESS_TRANSFER_WRITE_BIT,
            VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT | VK_ACCESS_HOST_WRITE_BIT);
  }
  context_->check(api.vkEndCommandBuffer(commands_), "record a copy");
}

void Slot::barrier(VkPipelineStageFlags from, VkAccessFlags written, VkPipelineStageFlags to,
                   VkAccessFlags accessed) {
  auto memory = blank<VkMemoryBarrier>(VK_STRUCTURE_TYPE_MEMORY_BARRIER);
  memory.srcAccessMask = written;
  memory.dstAccessMask = accessed;
  context_->api.vkCmdPipelineBarrier(commands_, from, to, 0, 1, &memory, 0, nullptr, 0, nullptr);
}

void Slot::wait() {
  context_->check(in_flight_ ? finish() : VK_SUCCESS, "finish a copy");
  if (in_flight_ == Direction::to_host) memory_->invalidate();
  in_flight_.reset();
}

// Waits in steps, so that it ends even if the driver tells only another call of a lost device.
VkResult Slot::finish() noexcept {
  const DeviceApi& api = context_->api;
  VkFence fence = fence_.get();
  for (;;) {
    VkResult result =
        api.vkWaitForFences(context_->device, 1, &fence, VK_TRUE, kWaitStepNanoseconds);
    if (result == VK_TIMEOUT) result = api.vkGetFenceStatus(context_->device, fence);
    if (result != VK_NOT_READY) return result;
    if (context_->is_lost()) return VK_ERROR_DEVICE_LOST;
  }
}

}  // namespace tensorlift::vulkan
