#include "devices/vulkan/pool.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/bytes.h"
#include "devices/vulkan/allocation.h"
#include "devices/vulkan/gaps.h"

namespace tensorlift::vulkan {
namespace {

// Shared blocks grow with what is in use, so that a small model takes little. A large tensor has a
// block to itself, which bounds the tail that a full-sized block can waste to a sixteenth.
constexpr std::uint64_t kFirstBlockBytes = std::uint64_t{4} << 20;
constexpr std::uint64_t kOwnBlockBytes = std::uint64_t{16} << 20;
constexpr std::uint64_t kFullBlockBytes = std::uint64_t{256} << 20;

// A cache line, so that threads that write neighbouring tensors share none.
constexpr std::uint64_t kLeastAlignment = 64;

// Some usages that a caller can add have alignments of their own. All are powers of two.
std::uint64_t alignment_for(const VkPhysicalDeviceLimits& limits, VkBufferUsageFlags extra_usage) {
  const std::uint64_t others =
      std::max(limits.minUniformBufferOffsetAlignment, limits.minTexelBufferOffsetAlignment);
  return std::max<std::uint64_t>({kLeastAlignment, limits.minStorageBufferOffsetAlignment,
                                  limits.optimalBufferCopyOffsetAlignment,
                                  extra_usage != 0 ? others : 0});
}

// Blocks of this size fill the device with half of the allocations that it allows.
std::uint64_t least_block_for(const Adapter& adapter) {
  const std::uint64_t count = adapter.properties.limits.maxMemoryAllocationCount;
  return std::max(kFirstBlockBytes, adapter.capacity_bytes / count * 2);
}

}  // namespace

struct Pool::Block {
  Block(Context& context, const Request& request)
      : allocation(context, request), size_bytes(request.size_bytes), gaps(size_bytes) {
    if (context.adapter.unified && allocation.is_coherent()) host_address = allocation.map();
  }

  std::uint64_t handle() const { return std::bit_cast<std::uint64_t>(allocation.buffer()); }

  Allocation allocation;
  std::uint64_t size_bytes;
  Gaps gaps;
  std::size_t leases = 0;
  std::byte* host_address = nullptr;
};

struct Pool::Lease {
  explicit Lease(std::shared_ptr<Pool> from) : pool(std::move(from)) {}

  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  ~Lease() {
    if (block != nullptr) pool->give_back(*this);
  }

  std::shared_ptr<Pool> pool;
  Block* block = nullptr;
  std::uint64_t offset = 0;
  std::uint64_t size_bytes = 0;
};

Pool::Pool(std::shared_ptr<Context> context, VkBufferUsageFlags extra_usage)
    : context_(std::move(context)),
      usage_(kCopyUsage | VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | extra_usage),
      alignment_(alignment_for(context_->adapter.properties.limits, extra_usage)),
      least_block_bytes_(least_block_for(context_->adapter)) {}

Pool::~Pool() = default;

Buffer Pool::allocate(std::uint64_t size_bytes) {
  context_->check(VK_SUCCESS, "allocate memory");
  if (size_bytes == 0) return {};
  const auto lease = std::make_shared<Lease>(shared_from_this());
  // An absurd size is left as it is, to be refused, since rounding it would overflow.
  lease->size_bytes = size_bytes > kMaxSize ? size_bytes : round_up(size_bytes, alignment_);
  const std::scoped_lock lock(mutex_);
  Block& block = block_with_room(lease->size_bytes);
  lease->offset = block.gaps.take(lease->size_bytes);
  lease->block = &block;
  ++block.leases;
  return {block.handle(), size_bytes, lease, lease->offset};
}

std::byte* Pool::host_address(std::uint64_t handle) {
  const std::scoped_lock lock(mutex_);
  const auto found = blocks_.find(handle);
  return found == blocks_.end() ? nullptr : found->second->host_address;
}

Pool::Block& Pool::block_with_room(std::uint64_t size_bytes) {
  std::uint64_t shared_bytes = 0;
  for (const auto& [handle, block] : blocks_) {
    if (block->gaps.largest_bytes() >= size_bytes) return *block;
    if (block->leases > 1) shared_bytes += block->size_bytes;
  }
  if (size_bytes >= std::max(kOwnBlockBytes, least_block_bytes_)) return add_block(size_bytes);
  const std::uint64_t grown = std::min(std::max(shared_bytes, 4 * size_bytes), kFullBlockBytes);
  const std::uint64_t wanted =
      std::min(std::max(grown, least_block_bytes_), context_->adapter.largest_bytes);
  // A device that is nearly full may still have room for less. Sizes repeat in a model, so a
  // whole number of this one wastes least.
  for (std::uint64_t block_bytes = wanted; block_bytes > size_bytes; block_bytes /= 2) {
    try {
      return add_block(round_down(block_bytes, size_bytes));
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::out_of_memory) throw;
    }
  }
  return add_block(size_bytes);
}

Pool::Block& Pool::add_block(std::uint64_t size_bytes) {
  auto block = std::make_unique<Block>(*context_, Request{.size_bytes = size_bytes,
                                                          .usage = usage_,
                                                          .types = context_->adapter.tensor_types,
                                                          .every_family = true});
  const std::uint64_t handle = block->handle();
  return *(blocks_[handle] = std::move(block));
}

void Pool::give_back(const Lease& lease) noexcept {
  const std::scoped_lock lock(mutex_);
  if (--lease.block->leases == 0) {
    blocks_.erase(lease.block->handle());
    return;
  }
  try {
    lease.block->gaps.put(lease.offset, lease.size_bytes);
  } catch (const std::bad_alloc&) {
    return;  // The range stays unused until its block goes.
  }
}

}  // namespace tensorlift::vulkan
