// No copy needs a barrier. A buffer in the COMMON state is promoted to COPY_SOURCE or COPY_DEST on
// its first use, and decays to COMMON when ExecuteCommandLists completes, on any kind of queue.
// Each list copies in one direction and is executed alone, so no buffer needs two states in one.
#include "devices/d3d12/staging.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "base/fail.h"

namespace tensorlift::d3d12 {
namespace {

constexpr D3D12_RANGE kNoBytes{0, 0};

ID3D12Resource* resource_of(const Copy& copy) {
  return reinterpret_cast<ID3D12Resource*>(copy.buffer->handle);
}

std::uint64_t resource_offset(const Copy& copy) {
  return copy.buffer->offset_bytes + copy.buffer_offset;
}

// Direct3D answers a bad copy by removing the device, or not at all. Returns the buffer's heap.
D3D12_HEAP_PROPERTIES check_copy(const Gpu& gpu, Direction direction, const Copy& copy) {
  ID3D12Resource* resource = resource_of(copy);
  if (resource == nullptr || !gpu.owns(*resource)) {
    fail(ErrorKind::invalid_argument, "the buffer is not a resource of {}", gpu.name());
  }
  const D3D12_RESOURCE_DESC desc = resource->GetDesc();
  if (desc.Dimension != D3D12_RESOURCE_DIMENSION_BUFFER) {
    fail(ErrorKind::invalid_argument, "the resource is a texture, not a buffer");
  }
  const std::uint64_t offset = resource_offset(copy);
  if (offset < copy.buffer_offset || offset > desc.Width || copy.size_bytes > desc.Width - offset) {
    fail(ErrorKind::invalid_argument, "cannot copy {} bytes at offset {} of a resource of {}",
         copy.size_bytes, offset, desc.Width);
  }
  D3D12_HEAP_PROPERTIES heap = kDefaultHeap;
  D3D12_HEAP_FLAGS flags{};
  // A reserved resource has no heap of its own.
  if (FAILED(resource->GetHeapProperties(&heap, &flags))) return kDefaultHeap;
  const bool writes = direction == Direction::to_device;
  if (heap.Type == (writes ? D3D12_HEAP_TYPE_UPLOAD : D3D12_HEAP_TYPE_READBACK)) {
    fail(ErrorKind::invalid_argument, "Direct3D cannot copy {} heap; use a DEFAULT one",
         writes ? "into an UPLOAD" : "out of a READBACK");
  }
  return heap;
}

}  // namespace

Mapping::Mapping(const Gpu& gpu, ID3D12Resource& resource, D3D12_RANGE read, D3D12_RANGE written)
    : resource_(resource), written_(written) {
  gpu.check(resource.Map(0, &read, &data_), "map a buffer");
}

Slot::Slot(std::shared_ptr<Gpu> gpu, std::size_t size_bytes, bool direct)
    : gpu_(*gpu), parts_(std::make_unique<Parts>()), size_bytes_(size_bytes), direct_(direct) {
  parts_->gpu = std::move(gpu);
  parts_->resource = gpu_.create_buffer(std::max<std::size_t>(size_bytes, 1), Heap::cached,
                                        D3D12_RESOURCE_FLAG_NONE);
  parts_->mapping.emplace(gpu_, *parts_->resource, kNoBytes, kNoBytes);
}

Slot::~Slot() {
  try {
    wait();
  } catch (...) {
    // A device that fails but was not removed may still be copying, so its memory must stay.
    // NOLINTNEXTLINE(bugprone-unused-return-value)
    if (!gpu_.is_removed()) static_cast<void>(parts_.release());
  }
}

void Slot::submit(Direction direction, std::span<const Copy> copies) {
  gpu_.check_present();
  if (in_flight_ && *in_flight_ != direction) wait();
  std::vector<Copy> by_cpu;
  std::vector<Copy> by_queue;
  for (const Copy& copy : copies) {
    if (copy.size_bytes == 0) continue;
    const D3D12_HEAP_PROPERTIES heap = check_copy(gpu_, direction, copy);
    const bool cached = heap.CPUPageProperty == D3D12_CPU_PAGE_PROPERTY_WRITE_BACK;
    (direct_ && cached ? by_cpu : by_queue).push_back(copy);
  }
  for (const Copy& copy : by_cpu) copy_directly(direction, copy);
  if (!by_queue.empty()) copy_on_queue(direction, by_queue);
}

void Slot::wait() {
  if (!in_flight_) return;
  if (!ticket_) ticket_ = gpu_.signal();
  gpu_.await(*ticket_, *parts_->waiter);
  if (std::exchange(in_flight_, std::nullopt) == Direction::to_host) {
    const Mapping invalidate(gpu_, *parts_->resource, {0, size_bytes_}, kNoBytes);
  }
}

void Slot::copy_directly(Direction direction, const Copy& copy) {
  const auto offset = static_cast<std::size_t>(resource_offset(copy));
  const D3D12_RANGE range{offset, offset + copy.size_bytes};
  const bool writes = direction == Direction::to_device;
  const Mapping mapping(gpu_, *resource_of(copy), writes ? kNoBytes : range,
                        writes ? range : kNoBytes);
  std::byte* from = &bytes()[copy.staging_offset];
  std::byte* to = mapping.data() + offset;
  if (!writes) std::swap(from, to);
  std::memcpy(to, from, copy.size_bytes);
}

void Slot::copy_on_queue(Direction direction, std::span<const Copy> copies) {
  ID3D12Resource* staging = parts_->resource.get();
  {
    const Mapping flush(gpu_, *staging, kNoBytes, {0, size_bytes_});
  }
  // A list that fails to close can never be reset, so it is kept only once it has closed.
  Ref<ID3D12GraphicsCommandList> list = open_list();
  for (const Copy& copy : copies) {
    if (direction == Direction::to_device) {
      list->CopyBufferRegion(resource_of(copy), resource_offset(copy), staging, copy.staging_offset,
                             copy.size_bytes);
    } else {
      list->CopyBufferRegion(staging, copy.staging_offset, resource_of(copy), resource_offset(copy),
                             copy.size_bytes);
    }
  }
  gpu_.check(list->Close(), "record a copy");
  parts_->list = std::move(list);
  gpu_.execute(parts_->list.get());
  in_flight_ = direction;
  ticket_.reset();  // If signalling fails, `wait` must not trust an older ticket.
  ticket_ = gpu_.signal();
}

Ref<ID3D12GraphicsCommandList> Slot::open_list() {
  Ref<ID3D12CommandAllocator>& allocator = parts_->allocator;
  if (!allocator) {
    allocator = gpu_.create<ID3D12CommandAllocator>(
        "create a command allocator", [&](const GUID& iid, void** out) {
          return gpu_.device().CreateCommandAllocator(gpu_.queue_type(), iid, out);
        });
  } else if (!in_flight_) {
    gpu_.check(allocator->Reset(), "reset a command allocator");
  }
  if (parts_->list) {
    gpu_.check(parts_->list->Reset(allocator.get(), nullptr), "reset a command list");
    return std::move(parts_->list);
  }
  return gpu_.create<ID3D12GraphicsCommandList>(
      "create a command list", [&](const GUID& iid, void** out) {
        return gpu_.device().CreateCommandList(0, gpu_.queue_type(), allocator.get(), nullptr, iid,
                                               out);
      });
}

}  // namespace tensorlift::d3d12
