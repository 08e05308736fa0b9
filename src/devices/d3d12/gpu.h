// An ID3D12Device with the queue that copies for it. Any thread may call any method.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

#include "devices/d3d12/platform.h"

namespace tensorlift::d3d12 {

enum class Heap : std::uint8_t {
  device,  // DEFAULT.
  cached,  // Write-back system memory. Unlike UPLOAD and READBACK, it copies in both directions.
};

class Gpu {
 public:
  // Creates a copy queue if `queue` is null.
  Gpu(std::string name, std::uint64_t memory_bytes, Ref<ID3D12Device> device,
      ID3D12CommandQueue* queue);

  const std::string& name() const { return name_; }

  ID3D12Device& device() const { return *device_; }

  D3D12_COMMAND_LIST_TYPE queue_type() const { return queue_type_; }

  // Whether the GPU reads cached system memory as fast as any other.
  bool is_unified() const { return unified_; }

  bool is_removed() const { return FAILED(device_->GetDeviceRemovedReason()); }

  bool owns(ID3D12DeviceChild& child) const;

  // Throws `device` if the device was removed.
  void check_present() const;

  void check(HRESULT result, std::string_view action) const;

  template <class Interface, class Make>
  Ref<Interface> create(std::string_view action, const Make& make) const {
    Ref<Interface> object;
    check(receive(object, make), action);
    return object;
  }

  Ref<ID3D12Resource> create_buffer(std::uint64_t width_bytes, Heap heap,
                                    D3D12_RESOURCE_FLAGS flags) const;

  // Counts a buffer against the device's limits, or throws `out_of_memory`. Windows would let a
  // full GPU spill into system memory without a word.
  void reserve(std::uint64_t size_bytes);

  void unreserve(std::uint64_t size_bytes) { reserved_bytes_ -= size_bytes; }

  void execute(ID3D12CommandList* list) { queue_->ExecuteCommandLists(1, &list); }

  // Returns a ticket for all that has been executed so far.
  std::uint64_t signal();

  // Blocks until the ticket's work is done. Throws `device` if it never will be.
  void await(std::uint64_t ticket, FenceWaiter& waiter);

 private:
  std::string name_;
  std::uint64_t memory_bytes_;
  std::uint64_t max_buffer_bytes_;
  Ref<ID3D12Device> device_;
  Ref<ID3D12Fence> fence_;
  Ref<ID3D12CommandQueue> queue_;
  D3D12_COMMAND_LIST_TYPE queue_type_ = D3D12_COMMAND_LIST_TYPE_COPY;
  bool unified_ = false;
  std::atomic<std::uint64_t> reserved_bytes_ = 0;
  std::mutex signal_mutex_;  // Tickets must reach the queue in order.
  std::uint64_t last_ticket_ = 0;
};

}  // namespace tensorlift::d3d12
