// Runs the conformance suite on each way to reach a Vulkan device, and checks after every test that
// the library has let go of everything.
#include <algorithm>

#include "devices/vulkan/adapter.h"
#include "machines.h"

namespace tensorlift::test {

VulkanHandles application_device() {
  static std::weak_ptr<VkDevice_T> last;
  static const auto queue_mutex = std::make_shared<std::mutex>();
  const vulkan::InstanceApi& api = real_vulkan();
  const vulkan::Adapter adapter = vulkan::find_adapters(api).front();
  std::shared_ptr<VkDevice_T> device = last.lock();
  if (!device) {
    const float priority = 1;
    auto queue = vulkan::blank<VkDeviceQueueCreateInfo>(VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO);
    queue.queueFamilyIndex = adapter.compute_queue.family;
    queue.queueCount = 1;
    queue.pQueuePriorities = &priority;
    auto features = vulkan::blank<VkPhysicalDeviceVulkan12Features>(
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES);
    features.bufferDeviceAddress = VK_TRUE;
    auto info = vulkan::blank<VkDeviceCreateInfo>(VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO);
    info.pNext = &features;
    info.queueCreateInfoCount = 1;
    info.pQueueCreateInfos = &queue;
    VkDevice created = nullptr;
    vulkan::check_available(api.vkCreateDevice(adapter.handle, &info, nullptr, &created));
    device.reset(created, [](VkDevice owned) { real_vulkan().vkDestroyDevice(owned, nullptr); });
    last = device;
  }
  VkQueue queue = nullptr;
  api.vkGetDeviceQueue(device.get(), adapter.compute_queue.family, 0, &queue);
  return {.instance = api.instance,
          .physical_device = adapter.handle,
          .device = device.get(),
          .queue = queue,
          .queue_family = adapter.compute_queue.family,
          .queue_mutex = queue_mutex,
          .owner = device};
}

namespace {

Backend on_vulkan(std::function<std::shared_ptr<Device>()> open) {
  return {"vulkan:0", std::move(open)};
}

Backend dressed_as(Hardware& (*hardware)()) {
  return on_vulkan([hardware] {
    hardware();
    return open_vulkan_device(0);
  });
}

std::shared_ptr<Device> open_staged() {
  return open_vulkan_device(0, {.force_staging = true});
}

std::shared_ptr<Device> open_adopted() {
  return adopt_vulkan_device(application_device(), {.force_staging = true});
}

// For tests that dress the device up themselves, before they open it.
std::shared_ptr<Device> open_nothing() {
  be_discrete();
  return nullptr;
}

INSTANTIATE_TEST_SUITE_P(Default, Conformance, testing::Values(Backend{"vulkan:0"}));
INSTANTIATE_TEST_SUITE_P(Staged, Conformance, testing::Values(on_vulkan(open_staged)));
INSTANTIATE_TEST_SUITE_P(Adopted, Conformance, testing::Values(on_vulkan(open_adopted)));
INSTANTIATE_TEST_SUITE_P(Discrete, Conformance, testing::Values(dressed_as(be_discrete)));
INSTANTIATE_TEST_SUITE_P(Integrated, Conformance, testing::Values(dressed_as(be_integrated)));
INSTANTIATE_TEST_SUITE_P(Staged, Vulkan, testing::Values(on_vulkan(open_staged)));
INSTANTIATE_TEST_SUITE_P(Adopted, Application, testing::Values(on_vulkan(open_adopted)));
INSTANTIATE_TEST_SUITE_P(Dressed, Simulated, testing::Values(on_vulkan(open_nothing)));

class LeakCheck : public testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& /*test*/) override {
    empty_cache();
    EXPECT_EQ(driver.devices, 0);
    EXPECT_EQ(driver.held_bytes(), 0U);
    driver = {};
  }
};

}  // namespace
}  // namespace tensorlift::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new tensorlift::test::LeakCheck);
  // If this fails, so does every open, for the same reason.
  tensorlift::test::error_of(tensorlift::test::install_driver);
  return RUN_ALL_TESTS();
}
