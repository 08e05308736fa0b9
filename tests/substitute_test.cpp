// The other tests rely on the substitute driver to notice faults. These show that it does.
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

}  // namespace
}  // namespace tensorlift::test
