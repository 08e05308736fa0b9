// Reads that bypass the page cache, and the way back when they are refused.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "driver/control.h"
#include "support/checks.h"
#include "support/pread_hook.h"

namespace tensorlift::test {
namespace {

// The last one ends the file inside a block.
Arrays cold_arrays() {
  return arrays_of({12, (6 * kMiB) + 4, 40, (2 * kMiB) + 20});
}

// Cold everywhere, on any file system. It serves `allowed` direct reads, and then refuses.
class ColdSource : public SpySource {
 public:
  ColdSource(const std::string& bytes, int allowed) : SpySource(bytes), allowed_(allowed) {}

  bool is_cold(std::uint64_t /*offset*/, std::uint64_t /*size*/) const override { return true; }

  bool read_direct(std::uint64_t offset, std::span<std::byte> out) const override {
    EXPECT_EQ(
        (offset | out.size() | reinterpret_cast<std::uintptr_t>(out.data())) % kDirectAlignment,
        0U);
    std::memset(out.data(), 0xee, out.size());
    if (--allowed_ < 0) return false;
    read_at(offset, out.first(std::min<std::uint64_t>(out.size(), size() - offset)));
    return true;
  }

 private:
  mutable std::atomic<int> allowed_;
};

TEST(DirectReads, AreAlignedAndStayWithinTheBudget) {
  const Arrays arrays = cold_arrays();
  for (const Layout layout : {Layout::unaligned, Layout::legacy, Layout::safetensors}) {
    const auto source = std::make_shared<ColdSource>(write_checkpoint(arrays, layout), 1'000'000);
    for (const auto& options :
         {least_budget("cpu"), least_budget("cuda"), on_threads("cuda", 3), LoadOptions()}) {
      substitute::reset();
      const Weights weights = Checkpoint::open(source).load(options);
      EXPECT_LE(substitute::report().peak_pinned_bytes, options.transfer.host_budget);
      EXPECT_GE(weights.stats.direct_bytes, 7 * kMiB) << layout;
      EXPECT_TRUE(holds(weights, arrays)) << layout;
    }
  }
}

TEST(DirectReads, MayBeRefusedFromTheStartOrPartWay) {
  const Arrays arrays = cold_arrays();
  const std::string bytes = write_checkpoint(arrays);
  for (const int allowed : {0, 2}) {
    for (const char* device : {"cpu", "cuda"}) {
      const auto source = std::make_shared<ColdSource>(bytes, allowed);
      const Weights weights = Checkpoint::open(source).load(least_budget(device));
      EXPECT_EQ(weights.stats.direct_bytes > 0, allowed > 0);
      EXPECT_LT(weights.stats.direct_bytes, kMiB);
      EXPECT_TRUE(holds(weights, arrays));
    }
  }
}

TEST(DirectReads, FeedACast) {
  const std::string bytes = write_checkpoint(arrays_of({4, kMiB + 4}), Layout::safetensors);
  LoadOptions options = least_budget("cuda");
  options.dtype = DType::bfloat16;
  const Weights cold = Checkpoint::open(std::make_shared<ColdSource>(bytes, 1000)).load(options);
  EXPECT_GT(cold.stats.direct_bytes, 0U);
  EXPECT_TRUE(same_bytes(contents(cold.tensors.at(1)),
                         contents(open_bytes(bytes).load(options).tensors.at(1))));
}

class ColdFile : public testing::Test {
 protected:
  void SetUp() override {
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
