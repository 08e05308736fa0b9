// The engine's use of memory and threads, and its progress reports.
#include <algorithm>
#include <future>
#include <random>
#include <thread>

#include "driver/control.h"
#include "formats/open.h"
#include "support/checks.h"
#include "support/raw_gpu.h"
#include "transfer/transfer.h"

namespace tensorlift::test {
namespace {

TEST(Budget, HoldsForTensorsLargerThanIt) {
  const Arrays arrays = arrays_of({(3 * kMiB) + 4, 40, 2 * kMiB});
  for (const Layout layout : {Layout::zip, Layout::deflated, Layout::legacy, Layout::safetensors}) {
    const Checkpoint checkpoint = open_arrays(arrays, layout);
    for (const std::uint64_t budget : {kMinHostBudget, (2 * kMiB) + 1}) {
      SCOPED_TRACE(testing::Message() << layout << " in " << budget);
      substitute::reset();
      const Weights weights = checkpoint.load(
          {.map_location = "cuda", .transfer = {.host_budget = budget, .threads = 64}});
      const substitute::Report report = substitute::report();
      EXPECT_LE(report.peak_pinned_bytes, budget);
      EXPECT_EQ(report.peak_device_bytes, checkpoint.data_bytes());
      EXPECT_EQ(report.misuses, Strings());
      EXPECT_TRUE(holds(weights, arrays));
    }
  }
}

TEST(Budget, BelowTheMinimumIsRefused) {
  const Checkpoint checkpoint = open_arrays(arrays_of({40}));
  const TransferOptions options{.host_budget = kMinHostBudget - 1};
  EXPECT_ERROR(checkpoint.load({.transfer = options}), invalid_argument, "budget");
  EXPECT_ERROR(checkpoint.verify(options), invalid_argument, "budget");
}

TEST(Batching, SmallTensorsShareReadsAndWaits) {
  const Arrays arrays = arrays_of(std::vector<std::size_t>(1000, 100));
  for (const Layout layout : {Layout::zip, Layout::legacy, Layout::safetensors}) {
    for (const char* device : {"cpu", "cuda"}) {
      SCOPED_TRACE(testing::Message() << layout << " to " << device);
      const Spied file(arrays, layout);
      substitute::reset();
      const Weights weights = file.checkpoint.load({.map_location = device});
      EXPECT_LE(file.source->reads, 20U);
      EXPECT_LE(substitute::report().calls["cuStreamSynchronize"], 50U);
      EXPECT_TRUE(holds(weights, arrays));
    }
  }
}

TEST(Batching, SmallTensorsShareCallsOfTheDriverThatHasBatches) {
  const Arrays arrays = arrays_of(std::vector<std::size_t>(2000, 400));
  for (const bool refuses_batches : {false, true}) {
    substitute::reset({.refuses_batches = refuses_batches});
    const Weights weights = open_arrays(arrays).load({.map_location = "cuda"});
    auto calls = substitute::report().calls;
    EXPECT_LT(calls["cuMemcpyBatchAsync_v2"], 10U);
    EXPECT_EQ(calls["cuMemcpyHtoDAsync_v2"], refuses_batches ? arrays.size() : 0U);
    EXPECT_TRUE(holds(weights, arrays));
  }
}

TEST(Transfer, RandomSizesBudgetsAndDevicesGiveTheSavedBytes) {
  const Strings devices = {"cpu", "cuda:0", "cuda:1"};
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    std::mt19937_64 random(seed);
    Arrays arrays;
    LoadOptions options{.transfer = {.host_budget = kMinHostBudget + (random() % (4 * kMiB)),
                                     .threads = static_cast<unsigned>(random() % 5)}};
    for (std::uint64_t i = 1 + (random() % 20); i > 0; --i) {
      // Near a power of two, where pieces begin and end.
      const std::size_t power = std::size_t{1} << (random() % 22);
      const std::size_t size = power - 1 + (random() % 3);
      arrays.push_back({"t" + std::to_string(i), noise(size, random()), DType::uint8});
      options.device_map.emplace_back(arrays.back().name, devices[random() % devices.size()]);
    }
    const Checkpoint checkpoint = open_arrays(arrays, kLayouts[seed % kLayouts.size()]);
    const Weights weights = checkpoint.load(options);
    EXPECT_TRUE(holds(weights, arrays)) << "seed " << seed;
    EXPECT_EQ(weights.stats.read_bytes, checkpoint.data_bytes()) << "seed " << seed;
  }
}

// So many that another thread reads their headers ahead.
TEST(Batching, OneDamagedHeaderAmongThousandsNamesItsRecord) {
  const Arrays arrays = arrays_of(std::vector<std::size_t>(5000, 8));
  std::string bytes = write_checkpoint(arrays);
  EXPECT_TRUE(holds(Checkpoint::open(open_memory(bytes_of(bytes))).load(), arrays));
  bytes[bytes.rfind("PK\3\4", bytes.find("data/2345"))] = 'Q';
  EXPECT_ERROR(Checkpoint::open(open_memory(bytes_of(bytes))), corrupt, "data/2345", "header");
}

TEST(Comparing, FindsExactlyTheBuffersThatDiffer) {
  const Arrays arrays = arrays_of({40, 48, 600 * kKiB, 56, 600 * kKiB});
  for (const Layout layout : {Layout::zip, Layout::deflated, Layout::safetensors}) {
    const std::string bytes = write_checkpoint(arrays, layout);
    const auto source = open_memory(bytes_of(bytes));
    const auto manifest = open_manifest(source, {});
    for (const DType dtype : {DType::float32, DType::float16, DType::float64}) {
      for (const char* name : {"cpu", "cuda"}) {
        SCOPED_TRACE(testing::Message() << layout << " " << to_string(dtype) << " " << name);
        const Weights weights =
            Checkpoint::open(source).load({.map_location = name, .dtype = dtype});
        std::vector<Block> blocks;
        std::vector<Buffer> buffers;
        for (std::uint32_t i = 0; i < arrays.size(); ++i) {
          blocks.push_back({i, 0, DType::float32, dtype, 0, arrays[i].data.size()});
          buffers.push_back(weights.tensors[i].buffer);
        }
        Device* const device = weights.tensors[0].device.get();
        for (const Buffer& changed : {buffers[1], buffers[4]}) {
          const auto staging = device->staging(1);
          staging->bytes()[0] = ~static_cast<std::byte>(contents(*device, changed).back());
          device->submit(*staging, Direction::to_device,
                         std::array{Copy{&changed, changed.size_bytes - 1, 0, 1}});
        }
        EXPECT_EQ(find_differences(*manifest, blocks, buffers, {&device, 1},
                                   {.host_budget = kMinHostBudget}),
                  (std::vector{false, true, false, false, true}));
      }
    }
  }
}

TEST(Threads, ASequentialSourceIsReadInOrderOnOne) {
  const Arrays arrays = arrays_of({2 * kMiB, 40, 2 * kMiB, 40, 40});
  const Spied file(arrays);
  std::vector<std::uint64_t> offsets;
  file.source->sequential = true;
  file.source->before_read = [&](std::uint64_t, std::uint64_t at) { offsets.push_back(at); };
  const Weights weights = file.checkpoint.load(on_threads("cuda", 4));
  EXPECT_EQ(weights.stats.threads, 1U);
  EXPECT_TRUE(std::ranges::is_sorted(offsets)) << testing::PrintToString(offsets);
  EXPECT_TRUE(holds(weights, arrays));
}

TEST(Threads, SeveralLoadOneCheckpointAtOnce) {
  const Arrays arrays = arrays_of({40, kMiB, 400});
  const Checkpoint checkpoint = open_arrays(arrays, Layout::deflated);
  std::vector<std::jthread> threads;
  for (const char* device : {"cpu", "cuda:0", "cuda:0", "cuda:1"}) {
    threads.emplace_back([&, device] {
      EXPECT_EQ(checkpoint.tensors().size(), arrays.size());
      EXPECT_TRUE(holds(checkpoint.load(least_budget(device)), arrays));
    });
  }
}

// Makes a load of many pieces last for several progress reports.
void slow_down(SpySource& source) {
  source.before_read = [](std::uint64_t, std::uint64_t) {
    std::this_thread::sleep_for(std::chrono::milliseconds(15));
  };
}

TEST(Progress, RisesFromZeroToTheTotalOnTheCallingThread) {
  const Spied file(arrays_of({8 * kMiB, 40}));
  slow_down(*file.source);
  std::vector<std::uint64_t> reports;
  LoadOptions options = on_threads("cuda", 2);
  options.transfer.progress = [&, caller = std::this_thread::get_id()](auto done, auto total) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    EXPECT_EQ(total, file.checkpoint.data_bytes());
    reports.push_back(done);
  };
  file.checkpoint.load(options);
  ASSERT_GT(reports.size(), 2U);
  EXPECT_EQ(reports.front(), 0U);
  EXPECT_EQ(reports.back(), file.checkpoint.data_bytes());
  EXPECT_TRUE(std::ranges::is_sorted(reports));
}

// Cancels once `bytes` are done, and returns how many were read.
std::uint64_t bytes_read_if_cancelled_at(std::uint64_t bytes, const Spied& file, unsigned threads) {
  struct Interrupt {};

  LoadOptions options = on_threads("cuda", threads);
  options.transfer.progress = [&](std::uint64_t done, std::uint64_t /*total*/) {
    if (done >= bytes) throw Interrupt();
  };
  file.source->read_bytes = 0;
  EXPECT_THROW(file.checkpoint.load(options), Interrupt);
  EXPECT_EQ(held_beyond_pool(), "");
  return file.source->read_bytes;
}

TEST(Progress, CancelsAtTheStartAndAtTheEnd) {
  const Spied file(arrays_of({kMiB}));
  EXPECT_EQ(bytes_read_if_cancelled_at(0, file, 2), 0U);
  EXPECT_GE(bytes_read_if_cancelled_at(kMiB, file, 2), kMiB);
}

TEST(Progress, CancelsInTheMiddleOfOneTensor) {
  for (const Layout layout : {Layout::zip, Layout::deflated}) {
    const Spied file({{"w", noise(layout == Layout::zip ? 16 * kMiB : 4 * kMiB)}}, layout);
    slow_down(*file.source);
    for (const unsigned threads : {1U, 2U}) {
      EXPECT_LT(bytes_read_if_cancelled_at(1, file, threads), file.checkpoint.data_bytes())
          << layout << " on " << threads;
    }
  }
}

}  // namespace
}  // namespace tensorlift::test
