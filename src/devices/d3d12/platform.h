// What differs between Windows and vkd3d. One source file serves each.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "devices/d3d12/api.h"

namespace tensorlift::d3d12 {

struct Adapter {
  std::string description;
  std::uint64_t memory_bytes = 0;
  std::uint64_t id = 0;  // As `adapter_id` gives it.
  std::function<HRESULT(const GUID&, void**)> create_device;
};

// The best first, and software last. Loads the driver, or throws `unavailable` with the reason.
std::vector<Adapter> find_adapters();

// Which adapter a device is on, whoever created it.
std::uint64_t adapter_id(ID3D12Device& device);

// Lets one thread sleep on a fence.
class Sleeper {
 public:
  Sleeper() = default;
  Sleeper(const Sleeper&) = delete;
  Sleeper& operator=(const Sleeper&) = delete;
  virtual ~Sleeper() = default;

  // Returns within a fraction of a second, whether or not `fence` has reached `value`.
  virtual HRESULT doze(ID3D12Fence& fence, std::uint64_t value) = 0;
};

std::unique_ptr<Sleeper> make_sleeper();

}  // namespace tensorlift::d3d12
