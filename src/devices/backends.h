// The built-in back ends. Each `list` and `open` throws `unavailable`, with the reason.
#pragma once

#include <memory>
#include <vector>

#include "platform/memory.h"
#include "tensorlift/device.h"

namespace tensorlift {

std::vector<DeviceInfo> list_cpu();
std::shared_ptr<Device> open_cpu(int index);

std::vector<DeviceInfo> list_cuda();
std::shared_ptr<Device> open_cuda(int index);

// Pins `bytes` for every GPU, through GPU `index`, while the result lives. Throws `device` if the
// driver refuses.
std::shared_ptr<void> pin_for_cuda(int index, std::span<std::byte> bytes);

std::vector<DeviceInfo> list_vulkan();
std::shared_ptr<Device> open_vulkan(int index);

std::vector<DeviceInfo> list_d3d12();
std::shared_ptr<Device> open_d3d12(int index);

// The kind of a PageableStaging.
inline constexpr const char* kHostStaging = "host";

// For back ends that copy from ordinary memory, and are done when `submit` returns.
class PageableStaging final : public Staging {
 public:
  explicit PageableStaging(std::size_t size_bytes) : pages_(size_bytes) {}

  std::span<std::byte> bytes() override { return pages_.bytes(); }

 private:
  Pages pages_;
};

}  // namespace tensorlift
