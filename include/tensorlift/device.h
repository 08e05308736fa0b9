// Devices, their buffers, and the interface that a back end implements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tensorlift {

// Memory on a device. Copies of a Buffer share it. To wrap memory of your own, leave `owner` empty.
struct Buffer {
  // The address on the CPU and on CUDA, a VkBuffer on Vulkan, an ID3D12Resource* on Direct3D 12.
  std::uint64_t handle = 0;
  std::uint64_t size_bytes = 0;
  std::shared_ptr<void> owner;     // Frees the memory, and keeps its device alive until then.
  std::uint64_t offset_bytes = 0;  // Where it starts in `handle`. Zero where that is an address.
};

// Host memory that a device copies from and to. It is readable at full speed and page-aligned.
// One thread uses it at a time. Destroying it waits for its copies.
class Staging {
 public:
  Staging() = default;
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  virtual ~Staging() = default;

  virtual std::span<std::byte> bytes() = 0;
};

enum class Direction : std::uint8_t { to_device, to_host };

struct Copy {
  const Buffer* buffer;
  std::uint64_t buffer_offset;
  std::size_t staging_offset;
  std::size_t size_bytes;
};

struct Caps {
  std::string name;               // Such as "cuda:1".
  bool host_addressable = false;  // Handles are host addresses, so loads need no staging.
  bool caller_thread = false;     // Submit and wait only on the thread that started the load.
  // If not empty, the library keeps this device's staging for later transfers, and hands it to any
  // device of the same kind. Such staging must be able to outlive its device.
  std::string staging_kind{};
};

// Any thread may call any method, several at once, unless `caps().caller_thread` is set.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual Caps caps() const = 0;

  // The contents are undefined. Throws `out_of_memory` when the device is full.
  virtual Buffer allocate(std::uint64_t size_bytes) = 0;

  // The result must not outlive the device, unless that has a `staging_kind`.
  virtual std::unique_ptr<Staging> staging(std::size_t size_bytes) = 0;

  // Starts the copies. Until `wait` returns, the staging bytes and the buffers belong to the
  // device. If it throws, some copies may have started.
  virtual void submit(Staging& staging, Direction direction, std::span<const Copy> copies) = 0;

  // Blocks until every copy submitted with `staging` is done.
  virtual void wait(Staging& staging) = 0;
};

// Opens "cpu"; or "cuda", "vulkan", "d3d12" or its synonym "dml", each with an optional ":N".
// Throws `unavailable`, with the reason, if it is absent.
std::shared_ptr<Device> open_device(std::string_view name);

// Opens a GPU whose copies run after the work now queued on `stream`, a CUstream of that GPU's
// primary context. Zero is the default stream.
std::shared_ptr<Device> open_cuda_after(int index, std::uintptr_t stream);

struct DeviceInfo {
  std::string name;
  std::string description;
  std::uint64_t memory_bytes = 0;
};

struct BackendInfo {
  std::string name;
  std::vector<DeviceInfo> devices;
  std::string unavailable_reason;  // Set when there are no devices.
};

std::vector<BackendInfo> list_backends();

// Gives back what the library keeps between transfers: pinned and other staging memory, streams,
// worker threads, and its hold on GPUs that nothing else uses. Transfers in progress keep theirs.
void empty_cache();

// Copies `out.size()` bytes of `buffer`, from `offset` on, to the host. Blocks.
void read_back(Device& device, const Buffer& buffer, std::uint64_t offset,
               std::span<std::byte> out);

}  // namespace tensorlift
