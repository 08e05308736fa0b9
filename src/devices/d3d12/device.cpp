// The Direct3D 12 back end: its devices and their buffers.
#include <algorithm>
#include <map>
#include <utility>

#include "base/bytes.h"
#include "devices/backends.h"
#include "devices/d3d12/result.h"
#include "devices/d3d12/staging.h"
#include "tensorlift/d3d12.h"

namespace tensorlift {
namespace d3d12 {
namespace {

// DirectML binds buffers in multiples of this.
constexpr std::uint64_t kWidthUnitBytes = 4;
// Direct3D's limit for a buffer that the CPU can see.
constexpr std::uint64_t kMostCachedBytes = 0xFFFF0000;
constexpr auto kBufferFlags = D3D12_RESOURCE_FLAG_ALLOW_UNORDERED_ACCESS;

struct Allocation {
  Allocation(std::shared_ptr<Gpu> owner, std::uint64_t size_bytes)
      : gpu(std::move(owner)), reserved_bytes(size_bytes) {
    gpu->reserve(size_bytes);
  }

  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  ~Allocation() { gpu->unreserve(reserved_bytes); }

  std::shared_ptr<Gpu> gpu;
  std::uint64_t reserved_bytes;
  Ref<ID3D12Resource> resource;
  std::optional<Mapping> mapping;  // Spares each direct copy the making of an address range.
};

class GpuDevice final : public Device {
 public:
  GpuDevice(std::shared_ptr<Gpu> gpu, const D3D12Options& options, bool is_adopted)
      : gpu_(std::move(gpu)),
        direct_(gpu_->is_unified() && !options.force_staging),
        // Kept slots would hold on to the caller's device.
        staging_kind_(is_adopted ? "" : fmt::format("d3d12 {} {}", fmt::ptr(gpu_.get()), direct_)) {
  }

  ID3D12Device& native() const { return gpu_->device(); }

  Caps caps() const override { return {.name = gpu_->name(), .staging_kind = staging_kind_}; }

  Buffer allocate(std::uint64_t size_bytes) override {
    gpu_->check_present();
    auto allocation = std::make_shared<Allocation>(gpu_, size_bytes);
    // An empty tensor gets a resource too: a null one cannot be bound.
    const std::uint64_t width = std::max(round_up(size_bytes, kWidthUnitBytes), kWidthUnitBytes);
    allocation->resource = direct_ ? try_cached_buffer(width) : nullptr;
    if (allocation->resource) {
      allocation->mapping.emplace(*gpu_, *allocation->resource, D3D12_RANGE{}, D3D12_RANGE{});
    } else {
      allocation->resource = gpu_->create_buffer(width, Heap::device, kBufferFlags);
    }
    return {reinterpret_cast<std::uintptr_t>(allocation->resource.get()), size_bytes, allocation};
  }

  std::unique_ptr<Staging> staging(std::size_t size_bytes) override {
    return std::make_unique<Slot>(gpu_, size_bytes, direct_);
  }

  void submit(Staging& staging, Direction direction, std::span<const Copy> copies) override {
    dynamic_cast<Slot&>(staging).submit(direction, copies);
  }

  void wait(Staging& staging) override { dynamic_cast<Slot&>(staging).wait(); }

 private:
  // Null if it is refused. The queue then fills one in the DEFAULT heap, which can be larger.
  Ref<ID3D12Resource> try_cached_buffer(std::uint64_t width_bytes) const {
    if (width_bytes > kMostCachedBytes) return nullptr;
    try {
      return gpu_->create_buffer(width_bytes, Heap::cached, kBufferFlags);
    } catch (const Error&) {
      return nullptr;
    }
  }

  std::shared_ptr<Gpu> gpu_;
  bool direct_;
  std::string staging_kind_;
};

std::string name_of(std::size_t index) {
  return fmt::format("d3d12:{}", index);
}

std::shared_ptr<Gpu> create_gpu(int index) {
  const std::vector<Adapter> adapters = find_adapters();
  const auto position = static_cast<std::size_t>(index);
  if (position >= adapters.size()) {
    fail(ErrorKind::unavailable, "Direct3D 12 sees {} adapter{}", adapters.size(),
         adapters.size() == 1 ? "" : "s");
  }
  const Adapter& adapter = adapters[position];
  Ref<ID3D12Device> device;
  check_available(receive(device, adapter.create_device),
                  fmt::format("{} gives no Direct3D 12 device", printable(adapter.description)));
  return std::make_shared<Gpu>(name_of(position), adapter.memory_bytes, std::move(device), nullptr);
}

// A resource works only on the device that made it, so each adapter has one while it is in use.
std::shared_ptr<Gpu> shared_gpu(int index) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<Gpu>> gpus;
  const std::scoped_lock lock(mutex);
  if (auto gpu = gpus[index].lock(); gpu && !gpu->is_removed()) return gpu;
  auto gpu = create_gpu(index);
  gpus[index] = gpu;
  return gpu;
}

std::shared_ptr<Gpu> adopt_gpu(ID3D12Device& device, ID3D12CommandQueue* queue) {
  const std::vector<Adapter> adapters = find_adapters();
  const auto found = std::ranges::find(adapters, adapter_id(device), &Adapter::id);
  // DXGI does not list adapters that can only compute.
  if (found == adapters.end()) {
    return std::make_shared<Gpu>("d3d12", kMaxSize, add_ref(device), queue);
  }
  return std::make_shared<Gpu>(name_of(static_cast<std::size_t>(found - adapters.begin())),
                               found->memory_bytes, add_ref(device), queue);
}

}  // namespace
}  // namespace d3d12

std::vector<D3D12Adapter> list_d3d12_adapters() {
  std::vector<D3D12Adapter> adapters;
  for (const d3d12::Adapter& each : d3d12::find_adapters()) {
    adapters.push_back({{d3d12::name_of(adapters.size()), each.description, each.memory_bytes},
                        each.luid,
                        each.dxgi_index});
  }
  return adapters;
}

std::vector<DeviceInfo> list_d3d12() {
  std::vector<DeviceInfo> devices;
  for (D3D12Adapter& adapter : list_d3d12_adapters()) devices.push_back(std::move(adapter.device));
  return devices;
}

std::shared_ptr<Device> open_d3d12(int index) {
  return open_d3d12_device(index);
}

std::shared_ptr<Device> open_d3d12_device(int index, const D3D12Options& options) {
  return std::make_shared<d3d12::GpuDevice>(d3d12::shared_gpu(index), options, false);
}

std::shared_ptr<Device> adopt_d3d12_device(void* device, void* queue, const D3D12Options& options) {
  if (device == nullptr) fail(ErrorKind::invalid_argument, "the ID3D12Device to adopt is null");
  return std::make_shared<d3d12::GpuDevice>(
      d3d12::adopt_gpu(*static_cast<ID3D12Device*>(device),
                       static_cast<ID3D12CommandQueue*>(queue)),
      options, true);
}

void* d3d12_device_of(const Device& device) {
  const auto* ours = dynamic_cast<const d3d12::GpuDevice*>(&device);
  if (ours == nullptr) {
    fail(ErrorKind::invalid_argument, "{} is not a Direct3D 12 device", quote(device.caps().name));
  }
  return &ours->native();
}

}  // namespace tensorlift
