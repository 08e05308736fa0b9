// What the back end chooses on hardware that lavapipe is not, and the limits that it keeps to.
#include <cstring>

#include "devices/backends.h"
#include "machines.h"

namespace tensorlift::test {
namespace {

using Indices = std::vector<std::uint32_t>;
using Queues = std::vector<std::pair<std::uint32_t, std::uint32_t>>;

TEST_P(Simulated, ListsTheBestAdapterFirstAndLeavesOutOldOnes) {
  std::vector<VkPhysicalDeviceProperties>& adapters = be_discrete().adapters;
  adapters.resize(4, adapters[0]);
  adapters[0].deviceType = VK_PHYSICAL_DEVICE_TYPE_CPU;
  adapters[1].deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  adapters[2].apiVersion = VK_API_VERSION_1_0;
  for (std::size_t i = 0; i < 4; ++i) std::memcpy(adapters[i].deviceName, &"a\0b\0c\0d"[2 * i], 2);
  Strings listed;
  for (const DeviceInfo& info : list_vulkan()) {
    listed.push_back(info.name + info.description + std::to_string(info.memory_bytes / kMiB));
  }
  EXPECT_EQ(listed, (Strings{"vulkan:0d1536", "vulkan:1b3584", "vulkan:2a3584"}));
  EXPECT_EQ(open_device("vulkan:2")->caps().name, "vulkan:2");
  EXPECT_ERROR(open_device("vulkan:3"), unavailable, "vulkan:3", "3 devices");
  adapters.clear();
  EXPECT_ERROR(open_device("vulkan"), unavailable, "no device");
}

TEST_P(Simulated, CopiesOnTheCopyEngineIntoBuffersThatEveryFamilyMayUse) {
  open();
  const Buffer buffer = uploaded("data");
  EXPECT_EQ(driver.submits, 1);
  EXPECT_EQ(driver.command_family, 2U);
  EXPECT_EQ(driver.queues, (Queues{{2, 1}, {0, 1}}));
  EXPECT_EQ(vulkan_handles(*device).queue_family, 0U);
  EXPECT_EQ(driver.buffer_families, (Indices{0, 1, 2, 3}));
  EXPECT_EQ(only_memory().type, 2U);
}

TEST_P(Simulated, WithoutACopyEngineStillKeepsOffTheCallersQueue) {
  be_discrete().families = {family(kComputes, 4), family(kComputes)};
  open_vulkan_device(0);
  EXPECT_EQ(driver.queues, (Queues{{1, 1}, {0, 1}}));
  be_discrete().families.pop_back();
  open_vulkan_device(0);
  EXPECT_EQ(driver.queues, (Queues{{0, 2}}));
}

TEST_P(Simulated, StagesInImportedPagesOrElseInCachedMemory) {
  open();
  auto staging = device->staging(kMiB);
  EXPECT_TRUE(only_memory().imported);
  staging.reset();
  driver.interfere = [](std::string_view name) {
    return name == "vkGetMemoryHostPointerPropertiesEXT" ? VK_ERROR_INVALID_EXTERNAL_HANDLE
                                                         : VK_SUCCESS;
  };
  staging = device->staging(kMiB);
  EXPECT_FALSE(only_memory().imported);
  EXPECT_EQ(only_memory().type, 4U);
}

TEST_P(Simulated, WritesUnifiedMemoryDirectlyUnlessToldNotTo) {
  be_integrated();
  open();
  const Buffer direct = uploaded("direct");
  EXPECT_EQ(driver.submits, 0);
  EXPECT_EQ(only_memory().type, 1U);
  device = open_vulkan_device(0, {.force_staging = true});
  const Buffer queued = uploaded("queued");
  EXPECT_EQ(driver.submits, 1);
  EXPECT_EQ(contents(*device, direct) + contents(*device, queued), "directqueued");
}

TEST_P(Simulated, AnIntegratedGpuGoesOnPastItsSmallLocalHeap) {
  Hardware& hardware = be_integrated();
  hardware.types = {{kMapped | kCached, 1}, {kLocal, 0}};
  hardware.heaps = {20 * kMiB, 100 * kMiB};
  open();
  Buffer local = device->allocate(16 * kMiB);
  EXPECT_EQ(only_memory().type, 1U);
  const Buffer spilled = device->allocate(16 * kMiB);
  local = {};
  EXPECT_EQ(only_memory().type, 0U);
}

TEST_P(Simulated, FillsTheHeapToItsEndAndNeverSpillsToTheHost) {
  be_discrete().heaps[0] = 23 * kMiB;
  open();
  std::vector<Buffer> buffers;
  for (int i = 0; i < 23; ++i) buffers.push_back(device->allocate(kMiB));
  EXPECT_ERROR(device->allocate(1), out_of_memory, "vulkan:0", std::to_string(23 * kMiB));
  EXPECT_EQ(driver.peak_bytes, 23 * kMiB);
  buffers.clear();
  EXPECT_EQ(device->allocate(23 * kMiB).size_bytes, 23 * kMiB);
}

TEST_P(Simulated, KeepsToTheLargestAllocationAndTheLargestBuffer) {
  for (auto limit : {&Hardware::largest_allocation, &Hardware::largest_buffer}) {
    driver.hardware.reset();
    be_discrete().*limit = 3 * kMiB;
    const auto limited = open_vulkan_device(0);
    limited->allocate(kMiB);
    limited->allocate(3 * kMiB);
    EXPECT_ERROR(limited->allocate((3 * kMiB) + 1), out_of_memory, std::to_string(3 * kMiB));
    EXPECT_ERROR(limited->allocate(~std::uint64_t{0}), out_of_memory, "largest");
    EXPECT_EQ(driver.peak_bytes, 3 * kMiB);
  }
}

TEST_P(Simulated, KeepsToTheCountOfAllocations) {
  be_discrete().adapters[0].limits.maxMemoryAllocationCount = 8;
  be_discrete().heaps[0] = 256 * kMiB;
  open();
  std::vector<Buffer> buffers;
  for (int i = 0; i < 16; ++i) buffers.push_back(device->allocate(16 * kMiB));
  ASSERT_LE(driver.memory.size(), 4U);
  std::vector<std::unique_ptr<Staging>> slots;
  for (auto count = driver.memory.size(); count < 8; ++count) slots.push_back(device->staging(1));
  EXPECT_ERROR(device->staging(1), out_of_memory, "allows 8 allocations");
  slots.pop_back();
  EXPECT_EQ(contents(*device, {buffers[0].handle, 1, nullptr}).size(), 1U);
}

TEST_P(Simulated, TenThousandTensorsShareAFewBlocksAlignedAndApart) {
  open();
  std::vector<Buffer> buffers;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::uint64_t> sizes;
  for (std::uint64_t size = 1; size <= 10000; ++size) {
    const Buffer& buffer = buffers.emplace_back(device->allocate(size));
    ASSERT_EQ(buffer.offset_bytes % 256, 0U);
    sizes[{buffer.handle, buffer.offset_bytes}] = size;
  }
  ASSERT_EQ(sizes.size(), buffers.size());
  std::pair<std::uint64_t, std::uint64_t> end;
  for (const auto& [start, size] : sizes) {
    ASSERT_GE(start, end);
    end = {start.first, start.second + size};
  }
  EXPECT_LE(driver.memory.size(), 5U);
  EXPECT_LE(driver.held_bytes(), 64 * kMiB);
  buffers.clear();
  EXPECT_EQ(driver.held_bytes(), 0U);
}

TEST_P(Simulated, FreedNeighboursMergeAndAreUsedAgain) {
  open();
  std::vector<Buffer> buffers;
  for (int i = 0; i < 8; ++i) buffers.push_back(device->allocate(kMiB / 2));
  const std::uint64_t offset = buffers[2].offset_bytes;
  for (const unsigned freed : {2U, 4U, 3U}) buffers[freed] = {};
  const Buffer merged = device->allocate(3 * kMiB / 2);
  EXPECT_EQ(merged.handle, buffers[0].handle);
  EXPECT_EQ(merged.offset_bytes, offset);
  EXPECT_EQ(only_memory().size_bytes, 4 * kMiB);
}

TEST_P(Simulated, ALargeTensorTakesItsOwnSizeAndGivesItBack) {
  open();
  const Buffer small = device->allocate(1);
  const std::uint64_t before = driver.held_bytes();
  Buffer large = device->allocate(20 * kMiB);
  EXPECT_EQ(driver.held_bytes(), before + (20 * kMiB));
  large = {};
  EXPECT_EQ(driver.held_bytes(), before);
}

}  // namespace
}  // namespace tensorlift::test
