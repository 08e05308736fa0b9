// A staging slot, and the copies between it and buffers.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "devices/d3d12/gpu.h"
#include "tensorlift/device.h"

namespace tensorlift::d3d12 {

// A buffer's bytes in the CPU's address space. Mappings nest, and each is a point where caches
// that are not coherent, as on some ARM systems, are invalidated and flushed.
class Mapping {
 public:
  // The ranges are those that the CPU will read, and will have written by the end.
  Mapping(const Gpu& gpu, ID3D12Resource& resource, D3D12_RANGE read, D3D12_RANGE written);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  ~Mapping() { resource_.Unmap(0, &written_); }

  std::byte* data() const { return static_cast<std::byte*>(data_); }

 private:
  ID3D12Resource& resource_;
  D3D12_RANGE written_;
  void* data_ = nullptr;
};

class Slot final : public Staging {
 public:
  // With `direct`, the CPU itself copies to and from buffers in cached memory.
  Slot(std::shared_ptr<Gpu> gpu, std::size_t size_bytes, bool direct);
  ~Slot() override;

  std::span<std::byte> bytes() override { return {parts_->mapping->data(), size_bytes_}; }

  void submit(Direction direction, std::span<const Copy> copies);
  void wait();

 private:
  // What copies in flight depend on.
  struct Parts {
    std::shared_ptr<Gpu> gpu;
    Ref<ID3D12Resource> resource{};
    std::optional<Mapping> mapping{};
    Ref<ID3D12CommandAllocator> allocator{};
    Ref<ID3D12GraphicsCommandList> list{};
    std::unique_ptr<FenceWaiter> waiter = make_fence_waiter();
  };

  void copy_directly(Direction direction, const Copy& copy);
  void copy_on_queue(Direction direction, std::span<const Copy> copies);
  Ref<ID3D12GraphicsCommandList> open_list();

  Gpu& gpu_;
  std::unique_ptr<Parts> parts_;
  std::size_t size_bytes_;
  bool direct_;
  std::optional<Direction> in_flight_;
  std::optional<std::uint64_t> ticket_;
};

}  // namespace tensorlift::d3d12
