// Fails each read and each driver call of a load in turn.
#include <cerrno>
#include <set>

#include "driver/control.h"
#include "support/checks.h"
#include "support/raw_gpu.h"

namespace tensorlift::test {
namespace {

// Small ones that are batched, and one that takes several pieces and threads.
Arrays mixed_arrays() {
  return arrays_of({40, 8, 2 * kMiB, 0, 20 * kKiB});
}

void assert_read_error(const std::optional<Error>& error) {
  ASSERT_TRUE(is_error(error, ErrorKind::io, {kFileName, "the disk broke"}));
  const std::string message = error->what();  // NOLINT(*-optional-access): asserted above.
  ASSERT_EQ(message.find(kFileName), message.rfind(kFileName)) << message;
  ASSERT_EQ(error->system_code(), EIO);  // NOLINT(*-optional-access)
}

class ReadFaults : public testing::TestWithParam<Layout> {};

TEST_P(ReadFaults, WhileOpening) {
  const auto source = std::make_shared<SpySource>(write_checkpoint(mixed_arrays(), GetParam()));
  Checkpoint::open(source);
  const std::uint64_t reads = source->reads;
  ASSERT_GT(reads, 0U);
  for (std::uint64_t failing = 1; failing <= reads; ++failing) {
    source->fail_read(failing);
    ASSERT_NO_FATAL_FAILURE(assert_read_error(error_of([&] { Checkpoint::open(source); })))
        << "read " << failing;
  }
  EXPECT_EQ(source.use_count(), 1);
}

TEST_P(ReadFaults, WhileLoading) {
  const Arrays arrays = mixed_arrays();
  const Spied file(arrays, GetParam());
  for (const auto& options : {on_threads("cpu", 2), on_threads("cuda", 3)}) {
    std::uint64_t failing = 1;
    for (;; ++failing) {
      SCOPED_TRACE("read " + std::to_string(failing));
      file.source->fail_read(failing);
      const auto error =
          error_of([&] { EXPECT_TRUE(holds(file.checkpoint.load(options), arrays)); });
      if (file.source->reads < failing && !error) break;
      ASSERT_NO_FATAL_FAILURE(assert_read_error(error));
      ASSERT_TRUE(names_a_tensor(*error, arrays));  // NOLINT(*-optional-access): asserted above.
      ASSERT_EQ(held_beyond_pool(), "");
    }
    EXPECT_GT(failing, 1U);
    file.source->before_read = nullptr;
    EXPECT_EQ(file.checkpoint.load(options).stats.threads, options.transfer.threads);
  }
}

INSTANTIATE_TEST_SUITE_P(Layouts, ReadFaults, testing::ValuesIn(kLayouts));

TEST(Faults, TheFirstErrorStopsTheReaders) {
  const Spied file(arrays_of({8 * kMiB}));
  file.source->before_read = [](std::uint64_t, std::uint64_t) {
    throw Error(ErrorKind::io, "the disk broke", EIO);
  };
  assert_read_error(error_of([&] { file.checkpoint.load(on_threads("cuda", 2)); }));
  EXPECT_LE(file.source->reads, 2U);
}

TEST(Faults, AnExceptionOfTheSourcesOwnReachesTheCaller) {
  struct Lost {};

  const Spied file(mixed_arrays());
  file.source->before_read = [](std::uint64_t number, std::uint64_t /*offset*/) {
    if (number == 3) throw Lost();
  };
  EXPECT_THROW(file.checkpoint.load(on_threads("cuda", 2)), Lost);
}

// Whether a load may succeed although this call failed: it only cleans up, or has a way round.
bool is_dispensable(const substitute::Report& report) {
  const std::set<std::string> dispensable = {
      "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2",   "cuMemHostRegister_v2",
      "cuMemHostUnregister", "cuMemFree_v2",         "cuStreamSynchronize",
      "cuStreamDestroy_v2",  "cuEventDestroy_v2",    "cuDevicePrimaryCtxRelease_v2",
      "cuCtxGetId",          "cuMemcpyBatchAsync_v2"};
  return dispensable.contains(report.failed_function) && report.lost_copies == 0;
}

// Returns the functions that were made to fail.
std::set<std::string> fail_each_driver_call(const LoadOptions& options) {
  const Arrays arrays = mixed_arrays();
  const Checkpoint checkpoint = open_arrays(arrays);
  std::set<std::string> failed;
  for (std::uint64_t failing = 1; !testing::Test::HasFailure(); ++failing) {
    substitute::reset({.fail_call = failing});
    Weights weights;
    const auto error = error_of([&] { weights = checkpoint.load(options); });
    const substitute::Report report = substitute::report();
    const std::string& function = report.failed_function;
    SCOPED_TRACE("call " + std::to_string(failing) + ", " + function);
    EXPECT_EQ(report.misuses, Strings());

    substitute::reset();
    if (error) {
      const ErrorKind kind =
          error->kind() == ErrorKind::unavailable ? ErrorKind::unavailable : ErrorKind::device;
      EXPECT_TRUE(is_error(error, kind, {kFileName, "CUDA_ERROR_UNKNOWN"}));
      const bool of_a_tensor = function == "cuMemAlloc_v2" || function == "cuMemcpyHtoDAsync_v2" ||
                               report.lost_copies > 0;
      EXPECT_TRUE(!of_a_tensor || names_a_tensor(*error, arrays)) << error->what();
    } else {
      EXPECT_TRUE(function.empty() || is_dispensable(report));
      EXPECT_TRUE(holds(weights, arrays));
    }
    weights = {};
    EXPECT_EQ(held_beyond_pool(), "");
    if (function.empty()) break;
    failed.insert(function);
  }
  return failed;
}

TEST(DriverFaults, OnOneThread) {
  const auto failed = fail_each_driver_call(on_threads("cuda", 1));
  for (const char* function :
       {"cuDevicePrimaryCtxRetain", "cuMemAlloc_v2", "cuMemHostRegister_v2",
        "cuMemcpyBatchAsync_v2", "cuStreamCreate", "cuMemcpyHtoDAsync_v2", "cuStreamSynchronize"}) {
    EXPECT_TRUE(failed.contains(function)) << function;
  }
}

TEST(DriverFaults, OnSeveralThreadsAndGpus) {
  LoadOptions options = on_threads("cuda:0", 3);
  options.device_map = {{"layer1", "cpu"}, {"layer4", "cuda:1"}};
  EXPECT_TRUE(fail_each_driver_call(options).contains("cuMemcpyHtoDAsync_v2"));
}

TEST(DriverFaults, WhenOrderedAfterAStream) {
  LoadOptions options = on_threads("cuda", 1);
  options.open_device = [](std::string_view) { return open_cuda_after(0, 0); };
  const auto failed = fail_each_driver_call(options);
  EXPECT_TRUE(failed.contains("cuEventRecord") && failed.contains("cuStreamWaitEvent"));
}

TEST(DriverFaults, WhileReadingBackAndFreeing) {
  const Arrays arrays = arrays_of({400});
  const Checkpoint checkpoint = open_arrays(arrays);
  int errors = 0;
  for (std::uint64_t failing = 1;; ++failing) {
    substitute::reset();
    Weights weights = checkpoint.load({.map_location = "cuda"});
    substitute::reset({.fail_call = failing});
    const auto error = error_of([&] { EXPECT_TRUE(holds(weights, arrays)); });
    weights = {};
    const substitute::Report report = substitute::report();
    SCOPED_TRACE(report.failed_function);
    ASSERT_EQ(report.misuses, Strings());
    ASSERT_EQ(held_beyond_pool(), "");
    if (report.failed_function.empty()) break;
    EXPECT_TRUE(error ? error->kind() == ErrorKind::device : is_dispensable(report));
    errors += error ? 1 : 0;
  }
  EXPECT_GT(errors, 0);
}

}  // namespace
}  // namespace tensorlift::test
