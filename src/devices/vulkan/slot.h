// Staging memory, with the command buffer and the fence for its copies.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "devices/vulkan/allocation.h"
#include "platform/memory.h"

namespace tensorlift::vulkan {

// Slots share only the queue, so threads record in parallel and wait for nothing but their own.
class Slot final : public Staging {
 public:
  Slot(std::shared_ptr<Context> context, std::size_t size_bytes);
  ~Slot() override;

  std::span<std::byte> bytes() override { return bytes_; }

  const Context& context() const { return *context_; }

  // Call `wait` first. The copies must lie within their buffers, and none may be empty.
  void submit(Direction direction, std::span<const Copy> copies);
  void wait();

 private:
  bool import_pages(std::size_t size_bytes);
  void allocate_mapped(std::size_t size_bytes);
  void record(Direction direction, std::span<const Copy> copies);
  void barrier(VkPipelineStageFlags from, VkAccessFlags written, VkPipelineStageFlags to,
               VkAccessFlags accessed);
  VkResult finish() noexcept;

  std::shared_ptr<Context> context_;
  std::optional<Pages> pages_;
  std::unique_ptr<Allocation> memory_;
  std::span<std::byte> bytes_;
  std::size_t lead_bytes_ = 0;  // Of the VkBuffer, in front of `bytes_`.
  Owned<VkCommandPool> command_pool_;
  Owned<VkFence> fence_;
  VkCommandBuffer commands_ = nullptr;
  std::optional<Direction> in_flight_;
};

}  // namespace tensorlift::vulkan
