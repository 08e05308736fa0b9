// What is kept between transfers, and how it is given back.

#include "api/save.h"
#include "plan/sizing.h"
#include "support/checks.h"
#include "support/raw_gpu.h"

namespace tensorlift::test {
namespace {

// Loads, reads back and copies out, in every way that sizes workers differently.
void use_gpu(const std::string& gpu) {
  for (const Layout layout : {Layout::zip, Layout::deflated}) {
    for (const Arrays& arrays : {arrays_of({40}), arrays_of({40, 5 * kMiB, 400})}) {
      const Checkpoint checkpoint = open_arrays(arrays, layout);
      const Weights weights = checkpoint.load({.map_location = gpu, .compare = true});
      EXPECT_TRUE(holds(weights, arrays));
      checkpoint.load({.map_location = gpu, .dtype = DType::float16, .transfer = {.threads = 6}});
      checkpoint.load({.map_location = "cpu"});
      std::string copy(arrays[0].data.size(), '\0');
      const Tensor& first = weights.tensors[0];
      const CopyOut out{"it", first.device.get(), first.buffer,
                        reinterpret_cast<std::uintptr_t>(copy.data())};
      copy_out({&out, 1}, nullptr, {});
      EXPECT_EQ(copy, arrays[0].data);
    }
  }
}

TEST(Pool, AfterTheFirstLoadNothingIsPinnedAndNoStreamIsCreated) {
  open_arrays(arrays_of({40})).load({.map_location = "cuda:1"});
  EXPECT_GT(substitute::report().pins, 0U);
  substitute::reset();
  use_gpu("cuda:1");
  substitute::Report report = substitute::report();
  EXPECT_EQ(report.pins + report.calls["cuMemHostUnregister"], 0U);
  EXPECT_EQ(report.calls["cuStreamCreate"] + report.calls["cuDevicePrimaryCtxRetain"], 0U);
  EXPECT_EQ(report.pageable_copies, 0U);
}

TEST(Pool, AllGpusShareThePinnedMemory) {
  use_gpu("cuda:0");
  const std::uint64_t pins = substitute::report().pins;
  use_gpu("cuda:1");
  EXPECT_EQ(substitute::report().pins, pins);
  EXPECT_EQ(substitute::report().pageable_copies, 0U);
  EXPECT_LE(substitute::report().peak_pinned_bytes, kDefaultHostBudget);
}

TEST(Pool, ASmallerBudgetShrinksIt) {
  const Checkpoint checkpoint = open_arrays(arrays_of({3 * kMiB}));
  checkpoint.load({.map_location = "cuda"});
  substitute::reset();
  checkpoint.load(least_budget("cuda"));
  EXPECT_GT(substitute::report().pins, 0U);
  EXPECT_LE(substitute::report().peak_pinned_bytes, kMinHostBudget);
}

TEST(Pool, EmptyCacheGivesItAllBackAndTheNextLoadWorks) {
  const Arrays arrays = arrays_of({40, 3 * kMiB});
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(holds(open_arrays(arrays).load({.map_location = "cuda:1"}), arrays));
    EXPECT_TRUE(mentions(substitute::held(), {"pinned bytes", "streams", "1 context retains"}));
    empty_cache();
    EXPECT_EQ(substitute::held(), "");
  }
}

TEST(Pool, EmptyCacheLeavesATransferInProgressAlone) {
  const Arrays arrays = arrays_of({40, 4 * kMiB});
  const Spied file(arrays);
  file.source->before_read = [](std::uint64_t, std::uint64_t) { empty_cache(); };
  EXPECT_TRUE(holds(file.checkpoint.load(on_threads("cuda", 3)), arrays));
}

TEST(Pool, AFailedReadLosesNoSlot) {
  const Spied file(arrays_of({4 * kMiB}));
  file.checkpoint.load(on_threads("cuda", 2));
  substitute::reset();
  file.source->fail_read(5);
  EXPECT_ERROR(file.checkpoint.load(on_threads("cuda", 2)), io);
  file.source->before_read = nullptr;
  file.checkpoint.load(on_threads("cuda", 2));
  EXPECT_EQ(substitute::report().pins, 0U);
}

TEST(Pool, WhereNothingCanBePinnedLoadsStillWork) {
  substitute::reset({.refuses_pinning = true});
  use_gpu("cuda:0");
  EXPECT_EQ(substitute::report().peak_pinned_bytes, 0U);
  EXPECT_GT(substitute::report().pageable_copies, 0U);
}

TEST(Pool, SurvivesAResetOfTheGpu) {
  use_gpu("cuda:0");
  substitute::cuDevicePrimaryCtxReset_v2(0);
  use_gpu("cuda:0");
  EXPECT_EQ(substitute::report().pageable_copies, 0U);
  substitute::cuDevicePrimaryCtxReset_v2(0);
}

TEST(Pool, AKeptSlotWaitsForTheStreamOfEachNewCaller) {
  const Checkpoint checkpoint = open_arrays({{"w", "fresh", DType::uint8}});
  checkpoint.load({.map_location = "cuda:1"});
  const RawGpu caller(1, "stale");
  caller.upload(caller.stream);
  LoadOptions options{.map_location = "cuda:1"};
  options.open_device = [&](std::string_view) { return open_cuda_after(1, caller.stream); };
  options.allocate = [&](Device&, const TensorInfo&, std::uint64_t) { return caller.buffer(); };
  const Weights weights = checkpoint.load(options);
  substitute::cuStreamSynchronize(caller.stream);
  EXPECT_EQ(contents(weights.tensors[0]), "fresh");
}

TEST(Pool, ThreadsServeOneLoadAfterAnother) {
  const Spied file(arrays_of({4 * kMiB}));
  std::atomic<int> new_threads = 0;
  file.source->before_read = [&](std::uint64_t, std::uint64_t) {
    thread_local bool is_known = false;
    if (!std::exchange(is_known, true)) ++new_threads;
  };
  for (int load = 0; load < 5; ++load) file.checkpoint.load(on_threads("cpu", 1));
  EXPECT_EQ(new_threads, 1);
  empty_cache();
  file.checkpoint.load(on_threads("cpu", 1));
  EXPECT_EQ(new_threads, 2);
}

TEST(Sizing, EveryBudgetCoversItsSlotsAndScratch) {
  for (std::uint64_t budget = kMinHostBudget; budget < 1024 * kMiB; budget += (budget / 9) + 1) {
    for (unsigned kinds = 0; kinds < 16; ++kinds) {
      const Workload workload{.footprint_bytes = 1024 * kMiB,
                              .inflates = (kinds & 1) != 0,
                              .needs_scratch = (kinds & 2) != 0,
                              .cold = (kinds & 4) != 0,
                              .remote = (kinds & 8) != 0};
      const Sizing sizing = size_workers(workload, {.host_budget = budget, .threads = 64});
      const bool has_scratch = !workload.remote || workload.inflates || workload.needs_scratch;
      SCOPED_TRACE(testing::Message() << budget << " for " << kinds);
      ASSERT_GT(sizing.slots, sizing.workers);
      ASSERT_GT(sizing.scratch_bytes, 2 * kDirectAlignment);
      ASSERT_LE(sizing.staging_bytes, budget);
      ASSERT_LE((sizing.slots * sizing.slot_bytes) +
                    (has_scratch ? sizing.workers * sizing.scratch_bytes : 0),
                sizing.staging_bytes);
    }
  }
}

}  // namespace
}  // namespace tensorlift::test
