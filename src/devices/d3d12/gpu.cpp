#include "devices/d3d12/gpu.h"

#include <chrono>
#include <limits>
#include <utility>

#include "base/bytes.h"
#include "devices/d3d12/result.h"

namespace tensorlift::d3d12 {
namespace {

// What every fence of a removed device reads.
constexpr std::uint64_t kRemovedTicket = std::numeric_limits<std::uint64_t>::max();

// Two interface pointers of one object need be equal only as IUnknown.
Ref<IUnknown> identity_of(IUnknown& object) {
  Ref<IUnknown> identity;
  receive(identity, [&](const GUID& iid, void** out) { return object.QueryInterface(iid, out); });
  return identity;
}

}  // namespace

Gpu::Gpu(std::string name, std::uint64_t memory_bytes, Ref<ID3D12Device> device,
         ID3D12CommandQueue* queue)
    : name_(std::move(name)),
      memory_bytes_(memory_bytes),
      max_buffer_bytes_(kMaxSize),
      device_(std::move(device)) {
  check_present();
  D3D12_FEATURE_DATA_ARCHITECTURE architecture{};
  check(
      device_->CheckFeatureSupport(D3D12_FEATURE_ARCHITECTURE, &architecture, sizeof architecture),
      "describe its memory");
  unified_ = architecture.UMA != 0 && architecture.CacheCoherentUMA != 0;
  D3D12_FEATURE_DATA_GPU_VIRTUAL_ADDRESS_SUPPORT addresses{};
  check(device_->CheckFeatureSupport(D3D12_FEATURE_GPU_VIRTUAL_ADDRESS_SUPPORT, &addresses,
                                     sizeof addresses),
        "describe its limits");
  if (addresses.MaxGPUVirtualAddressBitsPerResource < 63) {
    max_buffer_bytes_ = std::uint64_t{1} << addresses.MaxGPUVirtualAddressBitsPerResource;
  }
  fence_ = create<ID3D12Fence>("create a fence", [&](const GUID& iid, void** out) {
    return device_->CreateFence(0, D3D12_FENCE_FLAG_NONE, iid, out);
  });
  if (queue != nullptr) {
    if (!owns(*queue)) fail(ErrorKind::invalid_argument, "the queue belongs to another device");
    queue_ = add_ref(*queue);
    queue_type_ = queue->GetDesc().Type;
    return;
  }
  D3D12_COMMAND_QUEUE_DESC desc{};
  desc.Type = queue_type_;
  queue_ = create<ID3D12CommandQueue>("create a copy queue", [&](const GUID& iid, void** out) {
    return device_->CreateCommandQueue(&desc, iid, out);
  });
}

bool Gpu::owns(ID3D12DeviceChild& child) const {
  const auto owner = create<ID3D12Device>(
      "identify an object", [&](const GUID& iid, void** out) { return child.GetDevice(iid, out); });
  return owner == device_ || identity_of(*owner) == identity_of(*device_);
}

void Gpu::check_present() const {
  const HRESULT reason = device_->GetDeviceRemovedReason();
  if (SUCCEEDED(reason)) return;
  fail(ErrorKind::device, "{} was removed ({}); release it and its buffers, and open it again",
       name_, describe(reason));
}

void Gpu::check(HRESULT result, std::string_view action) const {
  if (SUCCEEDED(result)) return;
  check_present();
  const bool full = result == E_OUTOFMEMORY;
  fail(full ? ErrorKind::out_of_memory : ErrorKind::device, "{} {}: cannot {} ({})", name_,
       full ? "is out of memory" : "failed", action, describe(result));
}

Ref<ID3D12Resource> Gpu::create_buffer(std::uint64_t width_bytes, Heap heap,
                                       D3D12_RESOURCE_FLAGS flags) const {
  D3D12_HEAP_PROPERTIES properties = kDefaultHeap;
  if (heap == Heap::cached) {
    properties.Type = D3D12_HEAP_TYPE_CUSTOM;
    properties.CPUPageProperty = D3D12_CPU_PAGE_PROPERTY_WRITE_BACK;
    properties.MemoryPoolPreference = D3D12_MEMORY_POOL_L0;
  }
  D3D12_RESOURCE_DESC desc{};
  desc.Dimension = D3D12_RESOURCE_DIMENSION_BUFFER;
  desc.Width = width_bytes;
  desc.Height = 1;
  desc.DepthOrArraySize = 1;
  desc.MipLevels = 1;
  desc.SampleDesc.Count = 1;
  desc.Layout = D3D12_TEXTURE_LAYOUT_ROW_MAJOR;
  desc.Flags = flags;
  return create<ID3D12Resource>(
      fmt::format("allocate {} bytes", width_bytes), [&](const GUID& iid, void** out) {
        return device_->CreateCommittedResource(&properties, D3D12_HEAP_FLAG_NONE, &desc,
                                                D3D12_RESOURCE_STATE_COMMON, nullptr, iid, out);
      });
}

void Gpu::reserve(std::uint64_t size_bytes) {
  if (size_bytes > max_buffer_bytes_) {
    fail(ErrorKind::out_of_memory, "{} cannot allocate {} bytes: its largest buffer has {}", name_,
         size_bytes, max_buffer_bytes_);
  }
  std::uint64_t used_bytes = reserved_bytes_;
  do {
    if (size_bytes > memory_bytes_ - used_bytes) {
      fail(ErrorKind::out_of_memory,
           "{} is out of memory: cannot allocate {} bytes, with {} of its {} in use", name_,
           size_bytes, used_bytes, memory_bytes_);
    }
  } while (!reserved_bytes_.compare_exchange_weak(used_bytes, used_bytes + size_bytes));
}

std::uint64_t Gpu::signal() {
  const std::scoped_lock lock(signal_mutex_);
  check(queue_->Signal(fence_.get(), ++last_ticket_), "signal a fence");
  return last_ticket_;
}

void Gpu::await(std::uint64_t ticket, FenceWaiter& waiter) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kProbeInterval(500);
  for (auto probed = Clock::now();;) {
    const std::uint64_t reached = fence_->GetCompletedValue();
    check_present();
    if (reached == kRemovedTicket) check(DXGI_ERROR_DEVICE_REMOVED, "finish a copy");
    if (reached >= ticket) return;
    // When vkd3d loses its Vulkan device, the only sign is that the next submission fails.
    if (Clock::now() - probed > kProbeInterval) {
      signal();
      probed = Clock::now();
    }
    check(waiter.wait_briefly(*fence_, ticket), "wait for a copy");
  }
}

}  // namespace tensorlift::d3d12
