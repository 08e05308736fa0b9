// Real files, descriptors and pipes, and what the system may do to a read.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <thread>

#include "support/checks.h"
#include "support/pread_hook.h"

namespace tensorlift::test {
namespace {

class File : public testing::Test {
 protected:
  TempFolder folder;
  Arrays arrays = arrays_of({40, 300 * kKiB, 80});
  std::string bytes = write_checkpoint(arrays);
  std::string path = folder.write(kFileName, bytes);
};

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

TEST_F(File, ShortAndInterruptedReadsAreResumed) {
  std::atomic<std::size_t> calls = 0;
  const PreadHook hook([&](PreadCall call) {
    const std::size_t number = ++calls;
    if (number % 3 != 0) return PreadCall::fail(EINTR);
    call.size_bytes = std::min((call.size_bytes + 1) / 2, number);
    return call.run();
  });
  for (const Layout layout : kLayouts) {
    const auto checkpoint = Checkpoint::open(folder.write("f", write_checkpoint(arrays, layout)));
    for (const char* device : {"cpu", "cuda"}) {
      calls = 0;
      EXPECT_TRUE(holds(checkpoint.load(least_budget(device)), arrays)) << layout;
      EXPECT_GT(calls, 100U);
    }
  }
}

TEST_F(File, AFailedReadNamesTheTensorAndKeepsErrno) {
  const Checkpoint checkpoint = Checkpoint::open(path);
  const PreadHook hook([](PreadCall) { return PreadCall::fail(ESTALE); });
  const auto error = error_of([&] { checkpoint.load({.keys = Strings{"layer1"}}); });
  EXPECT_TRUE(is_error(error, ErrorKind::io, {path, "layer1.weight"}));
  EXPECT_EQ(error ? error->system_code() : 0, ESTALE);
}

TEST_F(File, ThatIsAbsentKeepsErrno) {
  const auto error = error_of([&] { Checkpoint::open(path + ".absent"); });
  EXPECT_TRUE(is_error(error, ErrorKind::io, {path + ".absent"}));
  EXPECT_EQ(error ? error->system_code() : 0, ENOENT);
}

TEST_F(File, TruncatedAfterOpeningIsAnError) {
  const Checkpoint checkpoint = Checkpoint::open(path);
  std::filesystem::resize_file(path, 100 * kKiB);
  EXPECT_ERROR(checkpoint.load(), corrupt, path, "while open");
}

TEST_F(File, RewrittenDuringALoadIsAnErrorEvenWithoutChecksums) {
  const auto checkpoint =
      Checkpoint::open(folder.write(kFileName, write_checkpoint(arrays, Layout::safetensors)));
  const auto later = std::filesystem::last_write_time(path) + std::chrono::seconds(1);
  const PreadHook hook([&](PreadCall call) {
    std::filesystem::last_write_time(path, later);
    return call.run();
  });
  EXPECT_ERROR(checkpoint.load(), corrupt, path, "changed");
}

TEST_F(File, ReplacedAfterOpeningStillLoadsAsItWas) {
  const Checkpoint checkpoint = Checkpoint::open(path);
  std::filesystem::rename(folder.write("next", "other bytes"), path);
  EXPECT_TRUE(holds(checkpoint.load(), arrays));
}

TEST_F(File, IsClosedWhileItsTensorsLiveOn) {
  const std::ptrdiff_t before = open_descriptors();
  const Weights weights = Checkpoint::open(path).load();
  folder.write(kFileName, "no checkpoint at all");
  EXPECT_ERROR(Checkpoint::open(path), corrupt, path);
  EXPECT_EQ(open_descriptors(), before);
  EXPECT_TRUE(holds(weights, arrays));
}

TEST_F(File, ADescriptorIsReadFromAnOffsetAndLeftWhereItWas) {
  const int descriptor = open(folder.write("padded", "padding" + bytes).c_str(), O_RDONLY);
  lseek(descriptor, 3, SEEK_SET);
  const Checkpoint checkpoint = Checkpoint::open(open_descriptor(descriptor, 7, "padded"));
  EXPECT_EQ(lseek(descriptor, 0, SEEK_CUR), 3);
  close(descriptor);
  EXPECT_TRUE(holds(checkpoint.load(), arrays));
}

TEST_F(File, APipeLoads) {
  const std::string pipe = folder.path() / "pipe";
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  const std::jthread writer([&] { std::ofstream(pipe, std::ios::binary) << bytes; });
  EXPECT_TRUE(holds(Checkpoint::open(pipe).load(), arrays));
}

TEST_F(File, MemoryLoads) {
  EXPECT_TRUE(holds(Checkpoint::open(open_memory(std::as_bytes(std::span(bytes)))).load(), arrays));
}

TEST_F(File, AMappingIsPrivateAndOutlivesItsSource) {
  const std::shared_ptr<std::byte> mapping = open_file(path)->map();
  ASSERT_TRUE(mapping);
  EXPECT_TRUE(same_bytes({reinterpret_cast<const char*>(mapping.get()), bytes.size()}, bytes));
  std::fill_n(mapping.get(), bytes.size(), std::byte{0});
  EXPECT_TRUE(holds(Checkpoint::open(path).load(), arrays));
}

}  // namespace
}  // namespace tensorlift::test
