// Loads onto a back end that the caller supplies.
#include <thread>

#include "driver/control.h"
#include "support/checks.h"
#include "support/raw_gpu.h"

namespace tensorlift::test {
namespace {

// Passes everything on to the substitute GPU, after telling `before_call`.
class WatchedDevice : public Device {
 public:
  WatchedDevice(bool caller_thread, std::function<void()> before_call)
      : caller_thread_(caller_thread), before_call_(std::move(before_call)) {}

  Caps caps() const override { return {.name = "npu:0", .caller_thread = caller_thread_}; }

  Buffer allocate(std::uint64_t size_bytes) override {
    before_call_();
    return inner_->allocate(size_bytes);
  }

  std::unique_ptr<Staging> staging(std::size_t size_bytes) override {
    before_call_();
    return inner_->staging(size_bytes);
  }

  void submit(Staging& staging, Direction direction, std::span<const Copy> copies) override {
    before_call_();
    inner_->submit(staging, direction, copies);
  }

  void wait(Staging& staging) override {
    inner_->wait(staging);
    before_call_();
  }

 private:
  // Its copies are late, which shows a slot that is reused too early.
  std::shared_ptr<Device> inner_ = open_device("cuda");
  bool caller_thread_;
  std::function<void()> before_call_;
};

LoadOptions onto_watched(bool caller_thread, const std::function<void()>& before_call) {
  LoadOptions options = on_threads("npu:0", 3);
  options.open_device = [=](std::string_view name) -> std::shared_ptr<Device> {
    if (name != "npu:0") return open_device(name);
    return std::make_shared<WatchedDevice>(caller_thread, before_call);
  };
  return options;
}

TEST(CustomDevice, ThatAsksForTheCallersThreadIsCalledOnNoOther) {
  const Arrays arrays = arrays_of({40, kMiB, 80, kMiB, kMiB});
  LoadOptions options = onto_watched(true, [caller = std::this_thread::get_id()] {
    EXPECT_EQ(std::this_thread::get_id(), caller);
  });
  options.device_map = {{"layer2", "cpu"}, {"layer3", "cuda:1"}};
  for (const Layout layout : {Layout::zip, Layout::deflated}) {
    const Weights weights = open_arrays(arrays, layout).load(options);
    EXPECT_EQ(devices_of(weights), (Strings{"npu:0", "npu:0", "cpu", "cuda:1", "npu:0"}));
    EXPECT_EQ(weights.stats.threads, 3U);
    EXPECT_TRUE(holds(weights, arrays));
  }
}

TEST(CustomDevice, IsOpenedOncePerLoad) {
  Strings opened;
  LoadOptions options{.map_location = "npu:0"};
  options.open_device = [&](std::string_view name) {
    opened.emplace_back(name);
    return open_device("cpu");
  };
  open_arrays(arrays_of({40, 40, 40})).load(options);
  EXPECT_EQ(opened, Strings{"npu:0"});
}

TEST(CustomDevice, AFailureOfAnyCallEndsTheLoadCleanly) {
  const Arrays arrays = arrays_of({40, 3 * kMiB});
  const Checkpoint checkpoint = open_arrays(arrays);
  for (const bool caller_thread : {false, true}) {
    int failing = 1;
    for (;; ++failing) {
      std::atomic<int> calls = 0;
      const LoadOptions options = onto_watched(caller_thread, [&] {
        if (++calls == failing) throw Error(ErrorKind::device, "it is on fire");
      });
      const auto error = error_of([&] { checkpoint.load(options); });
      if (calls < failing && !error) break;
      ASSERT_TRUE(is_error(error, ErrorKind::device, {kFileName, "on fire"})) << "call " << failing;
      ASSERT_EQ(held_beyond_pool(), "") << "call " << failing;
    }
    EXPECT_GT(failing, 4);
  }
}

TEST(CustomDevice, AFailedReadReleasesTheCallersThread) {
  const Spied file(arrays_of({4 * kMiB}));
  for (std::uint64_t failing = 1; failing <= 8; ++failing) {
    file.source->fail_read(failing);
    EXPECT_ERROR(file.checkpoint.load(onto_watched(true, [] {})), io, "layer0.weight");
  }
}

}  // namespace
}  // namespace tensorlift::test
