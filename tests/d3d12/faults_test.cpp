// The Direct3D 12 back end on a device that fails.
#include <atomic>
#include <chrono>
#include <thread>

#include "d3d12/fixture.h"

namespace tensorlift::test {
namespace {

constexpr auto kDeviceHung = static_cast<HRESULT>(0x887A0006);

ULONG references_to(IUnknown& object) {
  object.AddRef();
  return object.Release();
}

// vkd3d's own thread holds a fence, and so its device, until a moment after signalling it.
testing::AssertionResult references_fall_to(IUnknown& object, ULONG count) {
  for (int attempt = 0; attempt < 1000; ++attempt) {
    if (references_to(object) <= count) return testing::AssertionSuccess();
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return testing::AssertionFailure() << references_to(object) << " references, not " << count;
}

class Direct3DFaults : public Direct3D {
 protected:
  void SetUp() override {
    Direct3D::SetUp();
    if (!device) return;
    hooks->intercept<RemovedReason>([this](const auto&) { return reason.load(); });
    queue = direct_queue_of(*native);
    queue_hooks = std::make_unique<Hooks>(*queue);
    adopt({.force_staging = true}, queue.get());
  }

  // Lets the real copies finish, as the device only pretends to have stopped.
  void wait_for_queue() const {
    Ref<ID3D12Fence> fence;
    ASSERT_EQ(d3d12::receive(fence,
                             [&](const GUID& iid, void** out) {
                               return native->CreateFence(0, D3D12_FENCE_FLAG_NONE, iid, out);
                             }),
              S_OK);
    ASSERT_EQ(Signal::real(queue.get(), fence.get(), 1), S_OK);
    while (fence->GetCompletedValue() == 0) std::this_thread::yield();
  }

  const Arrays arrays = arrays_of({300 * kKiB, 12});
  std::atomic<HRESULT> reason = S_OK;
  Ref<ID3D12CommandQueue> queue;
  std::unique_ptr<Hooks> queue_hooks;
};

INSTANTIATE_TEST_SUITE_P(D3D12, Direct3DFaults, testing::Values(Backend{"d3d12:0"}));

TEST_P(Direct3DFaults, ARemovedDeviceFailsEveryCall) {
  const Buffer buffer = uploaded("lost");
  const auto staging = staged("lost");
  reason = kDeviceHung;
  EXPECT_ERROR(device->allocate(4), device, "d3d12:0 was removed", "DXGI_ERROR_DEVICE_HUNG");
  EXPECT_ERROR(transfer(*staging, Direction::to_host, {{&buffer, 0, 0, 4}}), device, "removed");
  EXPECT_ERROR(adopt(), device, "removed");
}

TEST_P(Direct3DFaults, RemovalEndsALoadWhoseFenceNeverMoves) {
  const ULONG references = references_to(*native);
  std::atomic<int> polls_left = -1;
  queue_hooks->intercept<Signal>([&](auto&&...) {
    wait_for_queue();
    polls_left = 3;
    return S_OK;
  });
  hooks->intercept<RemovedReason>([&](const auto&) {
    if (--polls_left == 0) reason = kDeviceHung;
    return reason.load();
  });
  EXPECT_ERROR(load(open_arrays(arrays)), device, kFileName, "d3d12:0 was removed");
  EXPECT_TRUE(references_fall_to(*native, references));
}

// Windows sets every fence of a removed device to this value.
TEST_P(Direct3DFaults, AFenceAtItsMaximumIsNotTakenForSuccess) {
  const Buffer buffer = device->allocate(4);
  const auto staging = staged("lost");
  queue_hooks->intercept<Signal>([&](const auto&, ID3D12Fence* fence, UINT64) {
    wait_for_queue();
    return fence->Signal(~UINT64{0});
  });
  EXPECT_ERROR(transfer(*staging, Direction::to_device, {{&buffer, 0, 0, 4}}), device, "REMOVED");
  reason = kDeviceHung;
}

// As on vkd3d when its Vulkan device is lost.
TEST_P(Direct3DFaults, AQueueThatDiesSilentlyIsFoundOut) {
  const Buffer buffer = device->allocate(4);
  const auto staging = staged("late");
  int signals = 0;
  queue_hooks->intercept<Signal>([&](auto&&...) { return ++signals == 1 ? S_OK : E_FAIL; });
  EXPECT_ERROR(transfer(*staging, Direction::to_device, {{&buffer, 0, 0, 4}}), device, "E_FAIL");
  queue_hooks.reset();
  EXPECT_EQ(contents(*device, buffer), "late");
}

TEST_P(Direct3DFaults, OpeningAgainDoesNotGiveTheRemovedDevice) {
  ASSERT_EQ(&native_of(*open_device("d3d12:0")), native);
  reason = kDeviceHung;
  std::shared_ptr<Device> after;
  // Windows gives no new device while the old one has references.
  const auto error = error_of([&] { after = open_device("d3d12:0"); });
  EXPECT_TRUE(error || &native_of(*after) != native);
}

TEST_P(Direct3DFaults, AnyCallMayFailAndNothingLeaks) {
  std::atomic<int> calls_left = 0;
  const auto fail_one = [&](const auto& real, auto&&...) {
    return --calls_left == 0 ? E_OUTOFMEMORY : real();
  };
  hooks->intercept<CreateQueue>(fail_one);
  hooks->intercept<CreateFence>(fail_one);
  hooks->intercept<CreateResource>(fail_one);
  hooks->intercept<CreateAllocator>(fail_one);
  hooks->intercept<CreateList>(fail_one);
  queue_hooks->intercept<Signal>(fail_one);
  device.reset();
  const ULONG references = references_to(*native);
  const Checkpoint checkpoint = open_arrays(arrays);
  for (ID3D12CommandQueue* given : {queue.get(), static_cast<ID3D12CommandQueue*>(nullptr)}) {
    for (int failing = 1;; ++failing) {
      calls_left = failing;
      const auto error = error_of([&] {
        adopt({.force_staging = true}, given);
        load(checkpoint);
      });
      device.reset();
      ASSERT_TRUE(references_fall_to(*native, references)) << "at call " << failing;
      if (calls_left > 0) {
        EXPECT_FALSE(error);
        EXPECT_GT(failing, 6);
        break;
      }
      ASSERT_TRUE(is_error(error, ErrorKind::out_of_memory, {"d3d12:0", "E_OUTOFMEMORY"}));
    }
  }
}

}  // namespace
}  // namespace tensorlift::test
