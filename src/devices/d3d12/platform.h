// What differs between Windows and vkd3d. One source file serves each.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "devices/d3d12/api.h"

namespace tensorlift::d3d12 {

struct Adapter {
  std::string description;
  std::uint64_t memory_bytes = 0;
  std::uint64_t id = 0;  // As `adapter_id` gives it.
  std::function<HRESULT(const GUID&, void**)> create_device;
  std::optional<std::uint64_t> luid{};
  std::optional<int> dxgi_index{};  // Its place in `EnumAdapters`.
};

// The best first, and software last. Loads the driver, or throws `unavailable` with the reason.
std::vector<Adapter> find_adapters();

// Which adapter a device is on, whoever created it.
std::uint64_t adapter_id(ID3D12Device& device);

// Lets one thread sleep on a fence.
class FenceWaiter {
 public:
  FenceWaiter() = default;
  FenceWaiter(const FenceWaiter&) = delete;
  FenceWaiter& operator=(const FenceWaiter&) = delete;
  virtual ~FenceWaiter() = default;

  // Returns within a fraction of a second, whether or not `fence` has reached `value`.
  virtual HRESULT wait_briefly(ID3D12Fence& fence, std::uint64_t value) = 0;
};

std::unique_ptr<FenceWaiter> make_fence_waiter();

}  // namespace tensorlift::d3d12
