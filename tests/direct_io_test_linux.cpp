// Direct reads of a file that is not in the page cache.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "support/file_fixture.h"
#include "support/platform.h"
#include "support/pread_hook.h"

namespace tensorlift::test {
namespace {

class ColdFile : public testing::Test {
 protected:
  void SetUp() override {
    if (!kHasLinuxAdditions) GTEST_SKIP() << "POSIX has no direct I/O";
    const int descriptor = open(path.c_str(), O_RDONLY | O_DIRECT);
    if (descriptor < 0) GTEST_SKIP() << "the file system of " << path << " has no direct I/O";
    fdatasync(descriptor);
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    unsigned char resident = 1;
    void* page = mmap(nullptr, 1, PROT_NONE, MAP_SHARED, descriptor, 4 * kMiB);
    mincore(page, 1, &resident);
    munmap(page, 1);
    close(descriptor);
    if ((resident & 1) != 0) GTEST_SKIP() << "the file system of " << path << " keeps it in RAM";
  }

  TempFolder folder;
  Arrays arrays = cold_arrays();
  std::string path = folder.write(kFileName, write_checkpoint(arrays, Layout::safetensors));
  // Opened while the file is cached, or the kernel's read-ahead would bring much of it back.
  Checkpoint checkpoint = Checkpoint::open(path);
};

TEST_F(ColdFile, IsReadDirectlyUntilItIsCached) {
  for (const char* device : {"cuda", "cpu"}) {
    SetUp();
    const Weights cold = checkpoint.load({.map_location = device});
    EXPECT_GE(cold.stats.direct_bytes, 4 * kMiB) << device;
    EXPECT_TRUE(holds(cold, arrays));
  }
  const auto source = open_file(path);
  std::vector<std::byte> everything(source->size());
  source->read_at(0, everything);
  EXPECT_EQ(checkpoint.load().stats.direct_bytes, 0U);
}

TEST_F(ColdFile, IsReadThroughTheCacheOnceDirectReadsAreRefused) {
  std::atomic<int> refusals = 0;
  const PreadHook hook([&](PreadCall call) {
    if (!call.is_direct()) return call.run();
    ++refusals;
    return PreadCall::fail(EINVAL);
  });
  const Weights weights = checkpoint.load({.transfer = {.threads = 1}});
  EXPECT_EQ(refusals, 1);
  EXPECT_EQ(weights.stats.direct_bytes, 0U);
  EXPECT_TRUE(holds(weights, arrays));
}

TEST_F(ColdFile, ShortAndInterruptedDirectReadsAreResumed) {
  std::atomic<int> calls = 0;
  const PreadHook hook([&](PreadCall call) {
    if (++calls % 2 != 0) return PreadCall::fail(EINTR);
    call.size_bytes = std::min(call.size_bytes, 64 * kKiB);
    return call.run();
  });
  const Weights weights = checkpoint.load({.map_location = "cuda"});
  EXPECT_GE(weights.stats.direct_bytes, 4 * kMiB);
  EXPECT_TRUE(holds(weights, arrays));
}

}  // namespace
}  // namespace tensorlift::test
