// What a program that uses Direct3D 12 itself would have.
#pragma once

#include <memory>

#include "d3d12/hooks.h"
#include "support/conformance.h"
#include "tensorlift/d3d12.h"

namespace tensorlift::test {

using d3d12::Ref;

inline ID3D12Device& native_of(const Device& device) {
  return *static_cast<ID3D12Device*>(d3d12_device_of(device));
}

inline ID3D12Resource& resource_of(const Buffer& buffer) {
  return *reinterpret_cast<ID3D12Resource*>(buffer.handle);
}

inline Ref<ID3D12CommandQueue> direct_queue_of(ID3D12Device& device) {
  const D3D12_COMMAND_QUEUE_DESC desc{D3D12_COMMAND_LIST_TYPE_DIRECT, 0, {}, 0};
  Ref<ID3D12CommandQueue> queue;
  EXPECT_EQ(
      d3d12::receive(queue, [&](const GUID& iid,
                                void** out) { return device.CreateCommandQueue(&desc, iid, out); }),
      S_OK);
  return queue;
}

// Tests replace `device` with one that adopts `native`, after they have hooked it.
class Direct3D : public Conformance {
 protected:
  void SetUp() override {
    Conformance::SetUp();
    if (!device) return;
    opened = device;
    native = &native_of(*device);
    hooks = std::make_unique<Hooks>(*native);
  }

  void TearDown() override { device.reset(); }

  void adopt(const D3D12Options& options = {.force_staging = true},
             ID3D12CommandQueue* queue = nullptr) {
    device = adopt_d3d12_device(native, queue, options);
  }

  // Changes what the device says of one of its features.
  template <class Data>
  void pretend(D3D12_FEATURE changed, const Data& answer) {
    hooks->intercept<CheckFeature>([=](const auto& real, D3D12_FEATURE feature, void* data, UINT) {
      if (feature != changed) return real();
      *static_cast<Data*>(data) = answer;
      return S_OK;
    });
  }

  Weights load(const Checkpoint& checkpoint, LoadOptions options = {}) const {
    options.map_location = "d3d12:0";
    options.open_device = [this](std::string_view) { return device; };
    return checkpoint.load(options);
  }

  std::shared_ptr<Device> opened;
  ID3D12Device* native = nullptr;
  std::unique_ptr<Hooks> hooks;
};

}  // namespace tensorlift::test
