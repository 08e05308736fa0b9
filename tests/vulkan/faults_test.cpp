// Failing calls, a lost device, and wrong requests.
#include <future>

#include "machines.h"

namespace tensorlift::test {
namespace {

// Fails each call of a load and a read-back in turn. With `lasting`, all later calls fail too.
void fail_every_call(VkResult code, bool lasting, ErrorKind kind, const Strings& words) {
  const Arrays arrays = arrays_of({12, 200 * kKiB});
  const Checkpoint checkpoint = open_arrays(arrays);
  // Devices are slow to create, so one serves for as long as it can.
  std::shared_ptr<Device> device;
  int errors = 0;
  for (int failing = 1, calls = 1; calls >= failing - 1; ++failing) {
    SCOPED_TRACE(failing);
    if (lasting) device.reset();
    device = open_vulkan_device(0, {.force_staging = true});
    LoadOptions options = loading_onto(device);
    options.transfer.host_budget = kMinHostBudget;
    calls = 0;
    driver.interfere = [&](std::string_view) {
      ++calls;
      return calls == failing || (lasting && calls > failing) ? code : VK_SUCCESS;
    };
    const auto error = error_of([&] { EXPECT_TRUE(holds(checkpoint.load(options), arrays)); });
    driver.interfere = nullptr;
    errors += error ? 1 : 0;
    // Other failures have a way round: another type of memory, or a smaller block.
    EXPECT_TRUE(error || !lasting || calls < failing);
    if (error) {
      EXPECT_TRUE(is_error(error, kind, words));
    }
    empty_cache();
    ASSERT_EQ(driver.held_bytes(), 0U);
  }
  EXPECT_GT(errors, 30);
}

TEST_P(Simulated, AnyCallMayRunOutOfMemory) {
  const Strings words = {"vulkan:0", "VK_ERROR_OUT_OF_HOST_MEMORY"};
  fail_every_call(VK_ERROR_OUT_OF_HOST_MEMORY, false, ErrorKind::out_of_memory, words);
}

TEST_P(Simulated, AnyCallMayFailWhereStagingIsMapped) {
  be_discrete().imports = false;
  be_discrete().types = {{kLocal, 0}, {kVisible | kCached, 1}};
  fail_every_call(VK_ERROR_UNKNOWN, false, ErrorKind::device, {"vulkan:0", "VK_ERROR_UNKNOWN"});
}

TEST_P(Simulated, TheDeviceMayBeLostAtAnyCall) {
  fail_every_call(VK_ERROR_DEVICE_LOST, true, ErrorKind::device, {"vulkan:0 was lost"});
}

TEST_P(Simulated, AWaitThatWouldNeverEndEndsWhenAnyCallLearnsOfTheLoss) {
  for (const bool status_tells : {true, false}) {
    driver.interfere = nullptr;
    device.reset();
    open();
    const Buffer buffer = device->allocate(4);
    const auto staging = staged("data");
    device->submit(*staging, Direction::to_device, std::array{Copy{&buffer, 0, 0, 4}});
    driver.interfere = [status_tells](std::string_view name) {
      if (name == "vkWaitForFences") return VK_TIMEOUT;
      return name == "vkGetFenceStatus" && !status_tells ? VK_NOT_READY : VK_ERROR_DEVICE_LOST;
    };
    auto waiting = std::async(std::launch::async, [&] { device->wait(*staging); });
    if (!status_tells) {
      EXPECT_ERROR(device->staging(1), device, "was lost");
    }
    EXPECT_ERROR(waiting.get(), device, "was lost");
  }
}

TEST_P(Simulated, ASlowCopyIsNoError) {
  open();
  int timeouts = 0;
  driver.interfere = [&](std::string_view name) {
    if (name == "vkGetFenceStatus") return VK_NOT_READY;
    return name == "vkWaitForFences" && ++timeouts < 100 ? VK_TIMEOUT : VK_SUCCESS;
  };
  EXPECT_EQ(contents(*device, uploaded("slow")), "slow");
}

TEST_P(Simulated, StagingOutlastsItsCopyEvenIfWaitingFails) {
  open();
  const Buffer buffer = device->allocate(4);
  auto staging = staged("data");
  driver.interfere = [](std::string_view name) {
    return name == "vkWaitForFences" ? VK_ERROR_OUT_OF_HOST_MEMORY : VK_SUCCESS;
  };
  EXPECT_ERROR(transfer(*staging, Direction::to_device, {{&buffer, 0, 0, 4}}), out_of_memory);
  staging.reset();
  driver.interfere = nullptr;
  EXPECT_EQ(contents(*device, buffer), "data");
}

TEST_P(Simulated, ALostDeviceStaysLostUntilItsBuffersAreDropped) {
  open();
  Buffer buffer = uploaded("data");
  driver.interfere = [](std::string_view) { return VK_ERROR_DEVICE_LOST; };
  EXPECT_ERROR(contents(*device, buffer), device, "was lost");
  driver.interfere = nullptr;
  EXPECT_ERROR(contents(*device, buffer), device, "was lost");
  EXPECT_ERROR(device->allocate(1), device, "was lost");
  device.reset();
  EXPECT_ERROR(open(), device, "was lost", "buffers are dropped");
  buffer = {};
  open();
  EXPECT_EQ(contents(*device, uploaded("again")), "again");
}

TEST_P(Simulated, SlotsAreKeptBetweenLoadsButNotALostDevice) {
  const Arrays arrays = arrays_of({12, 200 * kKiB});
  const auto load = [&] { return holds(open_arrays(arrays).load(least_budget("vulkan")), arrays); };
  EXPECT_TRUE(load());
  int slots_made = 0;
  driver.interfere = [&](std::string_view name) {
    slots_made += name == "vkCreateFence" ? 1 : 0;
    return VK_SUCCESS;
  };
  open_arrays(arrays).load(least_budget("vulkan"));
  EXPECT_EQ(slots_made, 0);
  driver.interfere = [](std::string_view name) {
    return name == "vkQueueWaitIdle" ? VK_ERROR_DEVICE_LOST : VK_SUCCESS;
  };
  open();
  driver.interfere = nullptr;
  EXPECT_EQ(driver.devices, 2);
  EXPECT_TRUE(load());
}

TEST_P(Vulkan, RefusesACopyOutOfRangeOrWithAnotherDevicesStaging) {
  const Buffer buffer = uploaded("data");
  const Buffer null{0, 4, nullptr};
  const auto staging = staged("more!");
  const std::size_t end = staging->bytes().size();
  const auto upload = [&](const Copy& copy) { transfer(*staging, Direction::to_device, {copy}); };
  EXPECT_ERROR(upload({&buffer, 0, 0, 5}), invalid_argument, "a buffer of 4");
  EXPECT_ERROR(upload({&buffer, ~std::uint64_t{0}, 0, 2}), invalid_argument, "a buffer of 4");
  EXPECT_ERROR(upload({&buffer, 0, end - 1, 2}), invalid_argument, "staging");
  EXPECT_ERROR(upload({&null, 0, 0, 4}), invalid_argument, "no VkBuffer");
  EXPECT_ERROR(device->wait(*open_device("cpu")->staging(1)), invalid_argument, "another device");
  EXPECT_ERROR(adopt_vulkan_device(application_device())->wait(*staging), invalid_argument,
               "another device");
  EXPECT_EQ(contents(*device, buffer), "data");
}

}  // namespace
}  // namespace tensorlift::test
