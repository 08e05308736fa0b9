// Overlapped and unbuffered reads. Wine accepts misaligned ones, so the tests look at each request.
#include <cerrno>
#include <condition_variable>
#include <mutex>
#include <set>

#include "platform/memory.h"
#include "platform/threads.h"
#include "support/file_fixture.h"
#include "support/read_hook_windows.h"
#include "support/variable.h"

namespace tensorlift::test {
namespace {

class Reads : public testing::Test {
 protected:
  std::shared_ptr<Source> open_unbuffered_from(const std::string& size) const {
    const Variable threshold("TENSORLIFT_UNBUFFERED_FROM", size);
    return open_file(path);
  }

  TempFolder folder;
  Arrays arrays = cold_arrays();
  std::string bytes = write_checkpoint(arrays, Layout::unaligned);
  std::string path = folder.write(kFileName, bytes);
};

TEST_F(Reads, UnbufferedOnesAreAligned) {
  const Checkpoint checkpoint = Checkpoint::open(open_unbuffered_from("0"));
  std::atomic<std::uint64_t> unbuffered_bytes = 0;
  const ReadHook hook([&](ReadCall call) {
    if (call.is_unbuffered()) {
      const auto address = reinterpret_cast<std::uintptr_t>(call.out);
      EXPECT_EQ((call.overlapped->Offset | call.size_bytes | address) % 4096, 0U);
      unbuffered_bytes += call.size_bytes;
    }
    return call.run();
  });
  for (const auto& options : {least_budget("cpu"), on_threads("cuda", 3), LoadOptions()}) {
    unbuffered_bytes = 0;
    const Weights weights = checkpoint.load(options);
    EXPECT_GE(weights.stats.direct_bytes, 7 * kMiB);
    EXPECT_GE(unbuffered_bytes, weights.stats.direct_bytes);
    EXPECT_TRUE(holds(weights, arrays));
  }
}

TEST_F(Reads, AMisalignedOneNeverReachesTheSystem) {
  const Pages pages(3 * kDirectAlignment);
  const auto read = [&](std::uint64_t offset, std::size_t address, std::size_t size_bytes) {
    return open_file(path)->read_direct(offset, pages.bytes().subspan(address, size_bytes));
  };
  EXPECT_TRUE(read(4096, 4096, 4096));
  const ReadHook hook([](ReadCall call) {
    ADD_FAILURE() << "a read of " << call.size_bytes << " bytes";
    return call.run();
  });
  EXPECT_FALSE(read(512, 0, 4096));
  EXPECT_FALSE(read(0, 512, 4096));
  EXPECT_FALSE(read(0, 0, 512));
}

TEST_F(Reads, TheSizeOfTheFileDecidesOnBuffering) {
  EXPECT_TRUE(open_unbuffered_from(std::to_string(bytes.size()))->is_cold(0, kMiB));
  EXPECT_FALSE(open_unbuffered_from(std::to_string(bytes.size() + 1))->is_cold(0, kMiB));
  EXPECT_ERROR(open_unbuffered_from("lots"), invalid_argument, "TENSORLIFT_UNBUFFERED_FROM",
               "lots");
  EXPECT_FALSE(open_file(path)->is_cold(0, kMiB));
  const std::string huge = folder.write_sparse("huge", {{physical_memory_bytes() / 4, "end"}});
  EXPECT_TRUE(open_file(huge)->is_cold(0, kMiB));
}

TEST_F(Reads, GoThroughTheCacheOnceUnbufferedOnesAreRefused) {
  const Checkpoint checkpoint = Checkpoint::open(open_unbuffered_from("0"));
  std::atomic<int> refusals = 0;
  const ReadHook hook([&](ReadCall call) {
    if (!call.is_unbuffered()) return call.run();
    ++refusals;
    return ReadCall::fail(ERROR_INVALID_PARAMETER);
  });
  const Weights weights = checkpoint.load(on_threads("cpu", 1));
  EXPECT_EQ(refusals, 1);
  EXPECT_EQ(weights.stats.direct_bytes, 0U);
  EXPECT_TRUE(holds(weights, arrays));
}

TEST_F(Reads, ShortOnesAreResumed) {
  for (const char* threshold : {"0", "1TB"}) {
    const Checkpoint checkpoint = Checkpoint::open(open_unbuffered_from(threshold));
    // The second size leaves the rest of an unbuffered read misaligned.
    for (const DWORD most : {65536UL, 50001UL}) {
      const ReadHook hook([&](ReadCall call) {
        EXPECT_TRUE(!call.is_unbuffered() || call.overlapped->Offset % 4096 == 0);
        call.size_bytes = std::min(call.size_bytes, most);
        return call.run();
      });
      EXPECT_TRUE(holds(checkpoint.load({.map_location = "cuda"}), arrays));
    }
  }
}

// Windows runs requests side by side if their handle is not synchronous. The library must also hold
// no lock around them, and give each an event of its own.
TEST_F(Reads, OfSeveralThreadsAreInFlightTogether) {
  if (usable_cpus() < 2) GTEST_SKIP() << "a load has two readers only with two CPUs";
  for (const char* threshold : {"0", "1TB"}) {
    const Checkpoint checkpoint = Checkpoint::open(open_unbuffered_from(threshold));
    std::mutex mutex;
    std::condition_variable arrived;
    std::set<HANDLE> events;
    const ReadHook hook([&](ReadCall call) {
      EXPECT_FALSE(call.is_synchronous());
      std::unique_lock lock(mutex);
      events.insert(call.overlapped->hEvent);
      arrived.notify_all();
      const bool met =
          arrived.wait_for(lock, std::chrono::seconds(30), [&] { return events.size() > 1; });
      lock.unlock();
      return met ? call.run() : ReadCall::fail(ERROR_TIMEOUT);
    });
    EXPECT_TRUE(holds(checkpoint.load(on_threads("cuda", 2)), arrays));
  }
}

TEST_F(Reads, AFailedOneNamesTheTensorAndGivesErrno) {
  const Checkpoint checkpoint = Checkpoint::open(path);
  const ReadHook hook([](ReadCall) { return ReadCall::fail(ERROR_CRC); });
  const auto error = error_of([&] { checkpoint.load({.keys = Strings{"layer1"}}); });
  EXPECT_TRUE(is_error(error, ErrorKind::io, {path, "layer1.weight", "Windows error 23"}));
  EXPECT_EQ(error ? error->system_code() : 0, EIO);
}

}  // namespace
}  // namespace tensorlift::test
