// Linux's leases, descriptors and pipes, and what the system may do to a read.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <thread>

#include "platform/path.h"
#include "support/file_fixture.h"
#include "support/pread_hook.h"

namespace tensorlift::test {
namespace {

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

TEST_F(File, APipeIsKnownWithoutWaitingForAWriter) {
  const std::string pipe = folder.path() / "pipe";
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  EXPECT_TRUE(is_pipe(pipe));
}

TEST_F(File, APreservedSourceOutlastsARewrite) {
  const std::shared_ptr<Source> source = open_file(path);
  const auto checkpoint = Checkpoint::open(source);
  std::shared_ptr<void> guard = source->preserve();
  if (!guard) GTEST_SKIP() << "this file system grants no lease";
  folder.write(kFileName, "something else");
  EXPECT_TRUE(holds(checkpoint.load(), arrays));
  guard.reset();
  EXPECT_ERROR(checkpoint.load(), corrupt, kFileName);
}

}  // namespace
}  // namespace tensorlift::test
