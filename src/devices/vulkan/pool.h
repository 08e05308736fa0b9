// Hands out ranges of a few large buffers, since a device may allow only 4096 allocations.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "devices/vulkan/context.h"

namespace tensorlift::vulkan {

// Any thread may call any method. Its buffers keep it alive, and a block goes back to the driver
// with the last buffer in it.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  Pool(std::shared_ptr<Context> context, VkBufferUsageFlags extra_usage);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  const std::shared_ptr<Context>& context() const { return context_; }

  Buffer allocate(std::uint64_t size_bytes);

  // Where the host can write the VkBuffer `handle`. Null unless it is ours, in unified memory.
  std::byte* host_address(std::uint64_t handle);

 private:
  struct Block;
  struct Lease;

  Block& block_with_room(std::uint64_t size_bytes);
  Block& add_block(std::uint64_t size_bytes);
  void give_back(const Lease& lease) noexcept;

  std::shared_ptr<Context> context_;
  VkBufferUsageFlags usage_;
  std::uint64_t alignment_;
  std::uint64_t least_block_bytes_;
  std::mutex mutex_;
  std::map<std::uint64_t, std::unique_ptr<Block>> blocks_;  // By their VkBuffer.
};

}  // namespace tensorlift::vulkan
