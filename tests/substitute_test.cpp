// The other tests rely on the substitute driver to notice faults. These show that it does.
#include <array>

#include "support/checks.h"
#include "support/raw_gpu.h"

namespace tensorlift::test {
namespace {

TEST(Substitute, CopiesOnlyWhenTheStreamIsSynchronised) {
  const RawGpu gpu(0, "early");
  gpu.upload(gpu.stream);
  std::memcpy(gpu.pinned, "later", gpu.size_bytes);
  EXPECT_EQ(contents(*open_device("cuda"), gpu.buffer()), std::string(5, '\xcd'));
  substitute::cuStreamSynchronize(gpu.stream);
  EXPECT_EQ(contents(*open_device("cuda"), gpu.buffer()), "later");
}

TEST(Substitute, ReportsWhatIsHeld) {
  const RawGpu gpu(1, "bytes");
  EXPECT_TRUE(mentions(substitute::held(), {"1 allocations", "5 pinned bytes", "1 streams",
                                            "1 pushed contexts", "1 context retains"}));
}

TEST(Substitute, ReportsMisuse) {
  using namespace substitute;
  Address address = 0;
  EXPECT_EQ(cuMemAlloc_v2(&address, 1), kInvalidContext);
  {
    const RawGpu other(1, "bytes");
    const RawGpu gpu(0, "bytes");
    EXPECT_EQ(cuMemcpyHtoDAsync_v2(gpu.address, gpu.pinned, 6, gpu.stream), kInvalidValue);
    EXPECT_EQ(cuMemcpyHtoDAsync_v2(gpu.address + 1, gpu.pinned, 5, gpu.stream), kInvalidValue);
    EXPECT_EQ(other.upload(gpu.stream), kInvalidValue);
    EXPECT_EQ(other.upload(other.stream), kInvalidContext);
    gpu.upload(gpu.stream);
  }
  const Strings misuses = report().misuses;
  ASSERT_EQ(misuses.size(), 8U);
  for (std::size_t i = 5; i < 8; ++i) EXPECT_TRUE(mentions(misuses[i], {"in flight"}));
  reset();
}

// Reads the GPU's buffer into pageable memory, which waits for its stream.
std::string downloaded(const RawGpu& gpu) {
  std::string bytes(gpu.size_bytes, '?');
  substitute::cuMemcpyDtoHAsync_v2(bytes.data(), gpu.address, bytes.size(), gpu.stream);
  return bytes;
}

// Returns how many there were, and lets the test pass in spite of them.
std::size_t take_misuses() {
  const std::size_t count = substitute::report().misuses.size();
  substitute::reset();
  return count;
}

TEST(Substitute, ReadsAPageableSourceAtOnceAndLeavesTheCopyQueued) {
  using namespace substitute;
  const RawGpu gpu(0, "bytes");
  std::string source = "early";
  EXPECT_EQ(cuMemcpyHtoDAsync_v2(gpu.address, source.data(), 5, gpu.stream), kSuccess);
  source[0] = 'x';
  EXPECT_EQ(cuStreamQuery(gpu.stream), kNotReady);
  EXPECT_EQ(downloaded(gpu), "early");
  EXPECT_EQ(report().pageable_copies, 2U);
}

TEST(Substitute, TreatsRegisteredMemoryAsPinned) {
  using namespace substitute;
  const RawGpu gpu(0, "bytes");
  std::string host = "early";
  ASSERT_EQ(cuMemHostRegister_v2(host.data(), 5, 0), kSuccess);
  EXPECT_TRUE(mentions(held(), {"10 pinned bytes"}));
  EXPECT_EQ(report().peak_pinned_bytes, 10U);
  cuMemcpyHtoDAsync_v2(gpu.address, host.data(), 5, gpu.stream);
  host[0] = 'x';
  EXPECT_EQ(downloaded(gpu), "xarly");
  EXPECT_EQ(cuMemHostUnregister(host.data()), kSuccess);
}

TEST(Substitute, ReportsMisuseOfRegisteredMemory) {
  using namespace substitute;
  const RawGpu gpu(0, "bytes");
  std::string host = "01234";
  ASSERT_EQ(cuMemHostRegister_v2(&host[1], 2, 0), kSuccess);
  ASSERT_EQ(cuMemHostRegister_v2(&host[3], 2, kRegisterPortable), kSuccess);
  EXPECT_EQ(cuMemHostRegister_v2(host.data(), 2, 0), kAlreadyRegistered);
  EXPECT_EQ(cuMemHostUnregister(&host[2]), kNotRegistered);
  EXPECT_EQ(cuMemFreeHost(&host[1]), kInvalidValue);
  EXPECT_EQ(cuMemcpyHtoDAsync_v2(gpu.address, host.data(), 2, gpu.stream), kInvalidValue);
  {
    const RawGpu other(1, "bytes");
    EXPECT_EQ(cuMemcpyHtoDAsync_v2(other.address, &host[1], 2, other.stream), kInvalidValue);
    EXPECT_EQ(cuMemcpyHtoDAsync_v2(other.address, &host[3], 2, other.stream), kSuccess);
    EXPECT_EQ(cuMemHostUnregister(&host[3]), kInvalidValue);
    cuStreamSynchronize(other.stream);
  }
  EXPECT_EQ(cuMemHostUnregister(&host[1]), kSuccess);
  EXPECT_EQ(take_misuses(), 6U);
}

TEST(Substitute, CanRefusePinning) {
  using namespace substitute;
  const RawGpu gpu(0, "bytes");
  reset({.refuses_pinning = true});
  void* pointer = nullptr;
  EXPECT_EQ(cuMemHostAlloc(&pointer, 1, 0), kOutOfMemory);
  EXPECT_EQ(cuMemHostRegister_v2(static_cast<void*>(&pointer), 1, 0), kOutOfMemory);
}

TEST(Substitute, QueuesABatchOnlyIfAllOfItIsValid) {
  using namespace substitute;
  const RawGpu gpu(0, "abcd");
  const auto host = reinterpret_cast<Address>(gpu.pinned);
  const std::array to{gpu.address, gpu.address + 2};
  const std::array from{host + 2, host};
  std::array<std::size_t, 2> sizes{2, 3};
  const std::size_t start = 0;
  std::size_t failed = 0;
  const auto batch = [&](const CopyAttributes& attributes, Handle stream) {
    return cuMemcpyBatchAsync_v2(to.data(), from.data(), sizes.data(), 2, &attributes, &start, 1,
                                 stream);
  };
  const CopyAttributes in_order{.source_order = kSourceInStreamOrder};

  EXPECT_EQ(cuMemcpyBatchAsync(to.data(), from.data(), sizes.data(), 2, &in_order, &start, 1,
                               &failed, gpu.stream),
            kInvalidValue);
  EXPECT_EQ(failed, 1U);
  sizes[1] = 2;
  EXPECT_EQ(batch({}, gpu.stream), kInvalidValue);
  EXPECT_EQ(batch(in_order, 0), kInvalidValue);
  EXPECT_EQ(cuStreamQuery(gpu.stream), kSuccess);
  EXPECT_EQ(take_misuses(), 3U);

  EXPECT_EQ(batch(in_order, gpu.stream), kSuccess);
  std::memcpy(gpu.pinned, "ABCD", gpu.size_bytes);
  EXPECT_EQ(downloaded(gpu), "CDAB");
  reset({.refuses_batches = true});
  EXPECT_EQ(batch(in_order, gpu.stream), kNotSupported);
}

TEST(Substitute, RunsAStreamOnlyAsFarAsTheEventThatIsWaitedFor) {
  using namespace substitute;
  const RawGpu gpu(0, "bytes");
  Handle event = 0;
  cuEventCreate(&event, 0);
  gpu.upload(gpu.stream);
  cuEventRecord(event, gpu.stream);
  gpu.upload(gpu.stream);
  EXPECT_EQ(cuEventQuery(event), kNotReady);
  cuEventSynchronize(event);
  EXPECT_EQ(cuEventQuery(event), kSuccess);
  EXPECT_EQ(cuStreamQuery(gpu.stream), kNotReady);
  cuStreamSynchronize(gpu.stream);
  cuEventDestroy_v2(event);
}

TEST(Substitute, AResetDestroysAllThatOneGpuHas) {
  using namespace substitute;
  const RawGpu other(0, "bytes");
  const std::string before = held();
  Handle context = 0;
  Handle stream = 0;
  Address address = 0;
  unsigned long long old_id = 0;
  unsigned long long id = 0;
  cuDevicePrimaryCtxRetain(&context, 1);
  cuCtxPushCurrent_v2(context);
  cuStreamCreate(&stream, kStreamNonBlocking);
  cuMemAlloc_v2(&address, sizeof id);
  cuMemHostRegister_v2(&id, sizeof id, 0);
  cuMemcpyHtoDAsync_v2(address, &id, sizeof id, stream);
  EXPECT_EQ(cuCtxGetId(context, &old_id), kSuccess);

  EXPECT_EQ(cuDevicePrimaryCtxReset_v2(1), kSuccess);
  EXPECT_EQ(cuCtxGetId(context, &id), kContextIsDestroyed);
  EXPECT_EQ(take_misuses(), 0U);
  EXPECT_EQ(cuMemAlloc_v2(&address, 1), kContextIsDestroyed);

  cuDevicePrimaryCtxRetain(&context, 1);
  EXPECT_EQ(cuCtxGetId(context, &id), kSuccess);
  EXPECT_NE(id, old_id);
  EXPECT_EQ(cuStreamSynchronize(stream), kInvalidHandle);
  cuCtxPopCurrent_v2(nullptr);
  for (int retain = 0; retain < 2; ++retain) EXPECT_EQ(cuDevicePrimaryCtxRelease_v2(1), kSuccess);
  EXPECT_EQ(held(), before);
  EXPECT_EQ(take_misuses(), 2U);
}

}  // namespace
}  // namespace tensorlift::test
