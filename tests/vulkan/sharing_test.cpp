// Working beside an application: on its device, its queue and its buffers.
#include <bit>
#include <future>

#include "devices/vulkan/allocation.h"
#include "machines.h"

namespace tensorlift::test {
namespace {

// Commands of the application's, submitted at once and waited for on destruction.
class Work {
 public:
  Work(const VulkanHandles& handles, const std::function<void(VkCommandBuffer)>& record)
      : device_(static_cast<VkDevice>(handles.device)) {
    auto pool = vulkan::blank<VkCommandPoolCreateInfo>(VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO);
    pool.queueFamilyIndex = handles.queue_family;
    TENSORLIFT_VK(vkCreateCommandPool)(device_, &pool, nullptr, &pool_);
    const VkCommandBufferAllocateInfo one{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr,
                                          pool_, VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
    VkCommandBuffer commands = nullptr;
    TENSORLIFT_VK(vkAllocateCommandBuffers)(device_, &one, &commands);
    const auto begin =
        vulkan::blank<VkCommandBufferBeginInfo>(VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO);
    TENSORLIFT_VK(vkBeginCommandBuffer)(commands, &begin);
    record(commands);
    TENSORLIFT_VK(vkEndCommandBuffer)(commands);
    auto submit = vulkan::blank<VkSubmitInfo>(VK_STRUCTURE_TYPE_SUBMIT_INFO);
    submit.commandBufferCount = 1;
    submit.pCommandBuffers = &commands;
    const std::scoped_lock lock(*handles.queue_mutex);
    TENSORLIFT_VK(vkQueueSubmit)(static_cast<VkQueue>(handles.queue), 1, &submit, VK_NULL_HANDLE);
  }

  ~Work() {
    TENSORLIFT_VK(vkDeviceWaitIdle)(device_);
    TENSORLIFT_VK(vkDestroyCommandPool)(device_, pool_, nullptr);
  }

 private:
  VkDevice device_;
  VkCommandPool pool_ = VK_NULL_HANDLE;
};

Work fill_with_x(const VulkanHandles& handles, const Buffer& buffer) {
  return {handles, [&](VkCommandBuffer commands) {
            TENSORLIFT_VK(vkCmdFillBuffer)
            (commands, std::bit_cast<VkBuffer>(buffer.handle), buffer.offset_bytes, 4, 0x78787878);
          }};
}

// Otherwise the silence of the layers in the other tests would prove nothing.
TEST_P(Application, TheLayersReportAMisuseAndARaceBetweenSubmissions) {
  const Buffer buffer = device->allocate(4);
  Strings messages;
  driver.expected_messages = &messages;
  {
    const Work first = fill_with_x(application_device(), buffer);
    const Work second = fill_with_x(application_device(), buffer);
  }
  const auto mistyped = vulkan::blank<VkFenceCreateInfo>(VK_STRUCTURE_TYPE_EVENT_CREATE_INFO);
  auto* const handle = static_cast<VkDevice>(application_device().device);
  VkFence fence = VK_NULL_HANDLE;
  TENSORLIFT_VK(vkCreateFence)(handle, &mistyped, nullptr, &fence);
  TENSORLIFT_VK(vkDestroyFence)(handle, fence, nullptr);
  driver.expected_messages = nullptr;
  ASSERT_EQ(messages.size(), 2U) << "CTest sets VK_LAYER_ENABLES, which this needs";
  EXPECT_TRUE(mentions(messages[0], {"WRITE_AFTER_WRITE"}));
  EXPECT_TRUE(mentions(messages[1], {"VUID-VkFenceCreateInfo-sType"}));
}

TEST_P(Application, CopiesRunAfterItsEarlierWorkOnTheQueue) {
  const Buffer buffer = uploaded("abcdefgh");
  const Work work = fill_with_x(application_device(), buffer);
  EXPECT_EQ(contents(*device, buffer), "xxxxefgh");
}

TEST_P(Application, ItsOwnBufferIsFilledThroughTheQueueEvenOnUnifiedMemory) {
  const auto context = vulkan::Context::adopt(application_device());
  const vulkan::Allocation own(*context,
                               {.size_bytes = 64, .types = context->adapter.tensor_types});
  const auto handle = std::bit_cast<std::uint64_t>(own.buffer());
  const Buffer whole{handle, 8, nullptr, 16};
  const Buffer part{handle, 3, nullptr, 19};
  device = adopt_vulkan_device(application_device());
  transfer(*staged("........"), Direction::to_device, {{&whole, 0, 0, 8}});
  transfer(*staged("abc"), Direction::to_device, {{&part, 0, 0, 3}});
  EXPECT_EQ(contents(*device, whole), "...abc..");
}

TEST_P(Application, TheLibraryHoldsItsMutexToSubmit) {
  VulkanHandles handles = application_device();
  handles.get_instance_proc_addr = reinterpret_cast<void*>(vulkan::own_instance().entry);
  device = adopt_vulkan_device(handles, {.force_staging = true});
  int locked_submits = 0;
  driver.interfere = [&](std::string_view name) {
    const auto is_held = [&] { return !std::unique_lock(*handles.queue_mutex, std::try_to_lock); };
    if (name == "vkQueueSubmit" && std::async(std::launch::async, is_held).get()) ++locked_submits;
    return VK_SUCCESS;
  };
  EXPECT_EQ(contents(*device, uploaded("data")), "data");
  EXPECT_EQ(locked_submits, 2);
  EXPECT_EQ(vulkan_handles(*device).queue_mutex, handles.queue_mutex);
}

TEST_P(Application, CanAskForBuffersWithAddresses) {
  const VulkanHandles handles = application_device();
  device = adopt_vulkan_device(handles, {}, VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT);
  const Buffer buffer = uploaded("data");
  const VkBufferDeviceAddressInfo info{VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr,
                                       std::bit_cast<VkBuffer>(buffer.handle)};
  EXPECT_NE(TENSORLIFT_VK(vkGetBufferDeviceAddress)(static_cast<VkDevice>(handles.device), &info),
            0U);
}

TEST_P(Application, ItsDeviceIsHeldUntilTheLastBufferGoes) {
  const std::weak_ptr<void> owner = application_device().owner;
  Buffer buffer = uploaded("data");
  device.reset();
  EXPECT_FALSE(owner.expired());
  buffer = {};
  EXPECT_TRUE(owner.expired());
}

TEST_P(Application, WrongHandlesAreRefused) {
  EXPECT_ERROR(adopt_vulkan_device({}), invalid_argument, "instance");
  VulkanHandles handles = application_device();
  handles.queue_family = 99;
  EXPECT_ERROR(adopt_vulkan_device(handles), invalid_argument, "queue family 99");
  handles.physical_device = handles.device;
  EXPECT_ERROR(adopt_vulkan_device(handles), invalid_argument, "physical device");
  EXPECT_ERROR(vulkan_handles(*open_device("cpu")), invalid_argument, "cpu");
}

TEST_P(Vulkan, ItsHandlesServeTheApplicationAndKeepTheDeviceOpen) {
  const VulkanHandles handles = vulkan_handles(*device);
  device.reset();
  device = open_device("vulkan");
  EXPECT_EQ(vulkan_handles(*device).device, handles.device);
  const Buffer buffer = uploaded("abcdefgh");
  fill_with_x(handles, buffer);
  EXPECT_EQ(contents(*adopt_vulkan_device(handles), buffer), "xxxxefgh");
}

}  // namespace
}  // namespace tensorlift::test
