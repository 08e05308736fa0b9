// The CUDA back end, and loads onto it, against the substitute driver.
#include <thread>

#include "support/checks.h"
#include "support/raw_gpu.h"

namespace tensorlift::test {
namespace {

TEST(Cuda, ListsBothGpus) {
  Strings listed;
  for (const BackendInfo& backend : list_backends()) {
    if (backend.name != "cuda") continue;
    for (const DeviceInfo& gpu : backend.devices) {
      listed.push_back(gpu.name + " " + gpu.description);
      EXPECT_EQ(gpu.memory_bytes, substitute::Settings().memory_bytes);
    }
  }
  EXPECT_EQ(listed, (Strings{"cuda:0 Substitute GPU 0", "cuda:1 Substitute GPU 1"}));
  EXPECT_EQ(open_device("cuda")->caps().name, "cuda:0");
}

TEST(Cuda, AnAbsentDeviceIsRefusedBeforeAnyDataIsRead) {
  Arrays arrays = arrays_of({40, 40});
  arrays[0].device = "cuda:0";
  arrays[1].device = "cuda:7";
  const Spied file(arrays);
  EXPECT_ERROR(file.checkpoint.load(), unavailable, kFileName, "cuda:7", "cuda:1", "map_location");
  EXPECT_ERROR(file.checkpoint.load({.map_location = "cuda:2"}), unavailable, kFileName, "cuda:2");
  EXPECT_ERROR(file.checkpoint.load({.map_location = "xpu"}), unavailable, kFileName, "xpu");
  EXPECT_EQ(file.source->reads, 0U);
  EXPECT_EQ(substitute::report().peak_device_bytes, 0U);
  EXPECT_TRUE(holds(file.checkpoint.load({.map_location = "cuda:7=cuda:1"}), arrays));
}

TEST(Cuda, OutOfMemoryNamesTheTensorAndFreesTheRest) {
  const Arrays arrays = arrays_of({kMiB, 2 * kMiB, 40});
  const Checkpoint checkpoint = open_arrays(arrays);
  substitute::reset({.memory_bytes = (3 * kMiB) - 1});
  EXPECT_ERROR(checkpoint.load({.map_location = "cuda:1"}), out_of_memory, kFileName,
               "layer1.weight", "cuda:1");
  EXPECT_EQ(held_beyond_pool(), "");
  EXPECT_EQ(substitute::report().misuses, Strings());

  substitute::reset({.memory_bytes = (3 * kMiB) + 40});
  EXPECT_TRUE(holds(checkpoint.load({.map_location = "cuda:1"}), arrays));
}

TEST(Cuda, OneLoadFillsSeveralGpusWithinOneBudget) {
  Arrays arrays = arrays_of({600 * kKiB, 40, 40, 600 * kKiB, 40, 40});
  const Strings saved = {"cuda:1", "cuda:0", "cuda:1", "cuda:0", "cpu", "cuda:1"};
  for (std::size_t i = 0; i < arrays.size(); ++i) arrays[i].device = saved[i];
  const Weights weights = open_arrays(arrays).load({.transfer = {.host_budget = kMinHostBudget}});
  EXPECT_LE(substitute::report().peak_pinned_bytes, kMinHostBudget);
  EXPECT_EQ(devices_of(weights), saved);
  EXPECT_EQ(substitute::gpu_of(weights.tensors[0].buffer.handle), 1);
  EXPECT_EQ(substitute::gpu_of(weights.tensors[1].buffer.handle), 0);
  EXPECT_TRUE(holds(weights, arrays));
}

// A caching allocator hands out memory that work on the caller's stream may still be writing.
TEST(Cuda, CopiesRunAfterTheWorkQueuedOnTheCallersStream) {
  for (const bool on_default_stream : {false, true}) {
    const RawGpu caller(1, "stale");
    const substitute::Handle stream = on_default_stream ? 0 : caller.stream;
    caller.upload(stream);

    const auto device = open_cuda_after(1, stream);
    const Buffer buffer = caller.buffer();
    const auto staging = device->staging(caller.size_bytes);
    std::memcpy(staging->bytes().data(), "fresh", caller.size_bytes);
    device->submit(*staging, Direction::to_device, std::array{Copy{&buffer, 0, 0, 5}});
    device->wait(*staging);

    substitute::cuStreamSynchronize(stream);
    EXPECT_EQ(contents(*device, buffer), "fresh") << "on stream " << stream;
  }
}

TEST(Cuda, LeavesTheCallersContextCurrent) {
  const RawGpu caller(1, "bytes");
  open_arrays(arrays_of({40})).load({.map_location = "cuda:0"});
  EXPECT_EQ(caller.upload(caller.stream), substitute::kSuccess);
  substitute::cuStreamSynchronize(caller.stream);
}

TEST(Cuda, ALoadedTensorHoldsItsMemoryAndNoStaging) {
  const Arrays arrays = arrays_of({40, 80});
  Tensor kept = open_arrays(arrays).load({.map_location = "cuda"}).tensors[1];
  EXPECT_TRUE(mentions(held_beyond_pool(), {"1 allocations", "1 context retains"}));
  EXPECT_FALSE(mentions(held_beyond_pool(), {"pinned"}));
  EXPECT_TRUE(same_bytes(contents(kept), arrays[1].data));
  std::jthread([&] { kept = {}; }).join();
  EXPECT_EQ(held_beyond_pool(), "");
}

}  // namespace
}  // namespace tensorlift::test
