// Direct3D 12 devices: choosing how they copy, and sharing one with the rest of a program.
//
// A Buffer's handle is an ID3D12Resource*. Each buffer that these devices allocate is a committed
// resource of its own that allows unordered access, with a width rounded up to four bytes. It is in
// the COMMON state whenever no copy is in flight.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "tensorlift/device.h"

namespace tensorlift {

struct D3D12Options {
  // Allocates in the DEFAULT heap and copies on the queue even on cache-coherent unified memory,
  // where buffers are otherwise in a custom heap that the CPU writes directly.
  bool force_staging = false;
};

struct D3D12Adapter {
  DeviceInfo device;
  // These are known on Windows alone. The LUID has its HighPart in the upper 32 bits.
  std::optional<std::uint64_t> luid;
  // The `device_id` of ONNX Runtime's DirectML provider, which counts adapters in another order.
  std::optional<int> onnxruntime_device_id;
};

// In the order of "d3d12:N". Throws `unavailable`, with the reason.
std::vector<D3D12Adapter> list_d3d12_adapters();

// Opens "d3d12:`index`". All that are open for one index share an ID3D12Device, and so can use each
// other's buffers. Throws `unavailable`, with the reason.
std::shared_ptr<Device> open_d3d12_device(int index, const D3D12Options& options = {});

// Works on the caller's ID3D12Device*, and takes its adapter's name. `queue` is an
// ID3D12CommandQueue* of that device, or null for a copy queue of the library's own. The result and
// its buffers hold references to both.
std::shared_ptr<Device> adopt_d3d12_device(void* device, void* queue = nullptr,
                                           const D3D12Options& options = {});

// The ID3D12Device* behind `device`, without a new reference. Throws `invalid_argument` if it is
// of another back end.
void* d3d12_device_of(const Device& device);

}  // namespace tensorlift
