// Reads that bypass the page cache, and the way back when they are refused.
#include <cstring>

#include "driver/control.h"
#include "platform/memory.h"
#include "support/file_fixture.h"

namespace tensorlift::test {
namespace {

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
    if (out.data() >= watched.data() && out.data() < std::to_address(watched.end())) {
      watched_bytes += out.size();
    }
    read_at(offset, out.first(std::min<std::uint64_t>(out.size(), size() - offset)));
    return true;
  }

  std::span<std::byte> watched;
  mutable std::atomic<std::size_t> watched_bytes = 0;  // What direct reads put there.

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

// The CPU, with one buffer, at a place of the caller's choice.
class PlacedDevice : public Device {
 public:
  explicit PlacedDevice(std::byte* place) : place_(place) {}

  Caps caps() const override { return host_->caps(); }

  Buffer allocate(std::uint64_t size_bytes) override {
    return {reinterpret_cast<std::uintptr_t>(place_), size_bytes, nullptr};
  }

  std::unique_ptr<Staging> staging(std::size_t size_bytes) override {
    return host_->staging(size_bytes);
  }

  void submit(Staging& staging, Direction direction, std::span<const Copy> copies) override {
    host_->submit(staging, direction, copies);
  }

  void wait(Staging& /*staging*/) override {}

 private:
  std::byte* place_;
  std::shared_ptr<Device> host_ = open_device("cpu");
};

TEST(DirectReads, GoStraightToMemoryThatIsAlignedAsTheFileIs) {
  const Arrays arrays = arrays_of({12, (6 * kMiB) + 4});
  const Array& large = arrays.at(1);
  const Pages pages(7 * kMiB);
  for (const Layout layout : {Layout::zip, Layout::unaligned, Layout::safetensors}) {
    const std::string bytes = write_checkpoint(arrays, layout);
    const std::size_t lead = bytes.find(large.data) % kDirectAlignment;
    for (const auto& [shift, allowed] : {std::pair(0U, 1000), {64U, 1000}, {0U, 1}, {0U, 0}}) {
      SCOPED_TRACE(testing::Message() << layout << ' ' << shift << ' ' << allowed);
      std::ranges::fill(pages.bytes(), std::byte{'.'});
      const auto source = std::make_shared<ColdSource>(bytes, allowed);
      source->watched = pages.bytes();
      auto device = std::make_shared<PlacedDevice>(&pages.bytes()[lead + shift]);
      Checkpoint::open(source).load(
          {.keys = Strings{large.name}, .open_device = [&](auto) { return device; }});

      std::string wanted(pages.bytes().size(), '.');
      wanted.replace(lead + shift, large.data.size(), large.data);
      EXPECT_TRUE(
          same_bytes({reinterpret_cast<const char*>(pages.bytes().data()), wanted.size()}, wanted));
      EXPECT_EQ(source->watched_bytes > 5 * kMiB, shift == 0 && allowed == 1000);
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

}  // namespace
}  // namespace tensorlift::test
