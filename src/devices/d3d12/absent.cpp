// Stands in for the back end in a build that had no Direct3D 12 headers.
#include "devices/backends.h"
#include "tensorlift/d3d12.h"
#include "tensorlift/error.h"

namespace tensorlift {
namespace {

[[noreturn]] void fail_without_headers() {
  throw Error(ErrorKind::unavailable,
              "this build has no Direct3D 12; on Linux, install the headers of vkd3d, and rebuild");
}

}  // namespace

std::vector<D3D12Adapter> list_d3d12_adapters() {
  fail_without_headers();
}

std::vector<DeviceInfo> list_d3d12() {
  fail_without_headers();
}

std::shared_ptr<Device> open_d3d12(int /*index*/) {
  fail_without_headers();
}

std::shared_ptr<Device> open_d3d12_device(int /*index*/, const D3D12Options& /*options*/) {
  fail_without_headers();
}

std::shared_ptr<Device> adopt_d3d12_device(void* /*device*/, void* /*queue*/,
                                           const D3D12Options& /*options*/) {
  fail_without_headers();
}

void* d3d12_device_of(const Device& /*device*/) {
  throw Error(ErrorKind::invalid_argument, "that is not a Direct3D 12 device");
}

}  // namespace tensorlift
