// What every back end must do. Each test program that links it adds back ends of its own.
#include <algorithm>
#include <cstring>
#include <thread>

#include "support/conformance.h"

// Without this, the sanitizers abort at an impossible allocation, where one test expects an error.
// NOLINTBEGIN(bugprone-reserved-identifier): they choose these names.
extern "C" const char* __asan_default_options() {
  return "allocator_may_return_null=1";
}

extern "C" const char* __tsan_default_options() {
  return "allocator_may_return_null=1";
}

// NOLINTEND(bugprone-reserved-identifier)

namespace tensorlift::test {
namespace {

TEST_P(Conformance, IsListedUnderItsName) {
  EXPECT_EQ(device->caps().name, GetParam().name);
  int listings = 0;
  for (const BackendInfo& backend : list_backends()) {
    for (const DeviceInfo& info : backend.devices) {
      if (info.name != GetParam().name) continue;
      ++listings;
      EXPECT_GT(info.memory_bytes, 0U);
      EXPECT_EQ(backend.unavailable_reason, "");
    }
  }
  EXPECT_EQ(listings, 1);
}

TEST_P(Conformance, StagingIsPageAlignedAndLargeEnough) {
  for (const std::size_t size : {std::size_t{1}, std::size_t{5000}, 3 * kMiB}) {
    const auto staging = device->staging(size);
    EXPECT_GE(staging->bytes().size(), size);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(staging->bytes().data()) % kDirectAlignment, 0U);
  }
}

TEST_P(Conformance, BytesMakeTheRoundTrip) {
  for (const std::size_t size : {std::size_t{1}, std::size_t{4097}, (9 * kMiB) + 3}) {
    const std::string bytes = noise(size, size);
    EXPECT_TRUE(same_bytes(contents(*device, uploaded(bytes)), bytes));
  }
}

TEST_P(Conformance, ABatchOfUploadsChangesOnlyItsRanges) {
  const Buffer first = uploaded("..........");
  const Buffer second = uploaded("-----");
  transfer(*staged("abcdefg"), Direction::to_device,
           {{&first, 1, 4, 3}, {&second, 3, 0, 2}, {&first, 9, 2, 1}, {&second, 0, 0, 0}});
  EXPECT_EQ(contents(*device, first), ".efg.....c");
  EXPECT_EQ(contents(*device, second), "---ab");
}

TEST_P(Conformance, ABatchOfDownloadsChangesOnlyItsRanges) {
  const Buffer first = uploaded("abcdefg");
  const Buffer second = uploaded("XYZ");
  const auto staging = staged("..........");
  transfer(*staging, Direction::to_host, {{&first, 4, 1, 3}, {&second, 1, 8, 2}});
  EXPECT_EQ(front_of(*staging, 10), ".efg....YZ");
}

TEST_P(Conformance, OneWaitCoversEverySubmit) {
  const Buffer buffer = uploaded("....");
  const auto staging = staged("abcd");
  device->submit(*staging, Direction::to_device, std::array{Copy{&buffer, 0, 2, 2}});
  transfer(*staging, Direction::to_device, {{&buffer, 2, 0, 2}});
  std::ranges::fill(staging->bytes(), std::byte{0});
  EXPECT_EQ(contents(*device, buffer), "cdab");
}

TEST_P(Conformance, DestroyingStagingWaitsForItsCopies) {
  const std::string bytes = noise(kMiB);
  const Buffer buffer = device->allocate(kMiB);
  device->submit(*staged(bytes), Direction::to_device, std::array{Copy{&buffer, 0, 0, kMiB}});
  EXPECT_TRUE(same_bytes(contents(*device, buffer), bytes));
}

TEST_P(Conformance, NothingToDoIsNoError) {
  const Buffer empty = device->allocate(0);
  const auto staging = staged("kept");
  device->wait(*staging);
  transfer(*staging, Direction::to_host, {});
  EXPECT_EQ(front_of(*staging, 4), "kept");
  EXPECT_EQ(contents(*device, empty), "");
}

TEST_P(Conformance, ReadsBackARangeAndRefusesOnePastTheEnd) {
  const Buffer buffer = uploaded("abcdefg");
  std::string out(3, '\0');
  const auto bytes = std::as_writable_bytes(std::span(out));
  read_back(*device, buffer, 4, bytes);
  EXPECT_EQ(out, "efg");
  EXPECT_ERROR(read_back(*device, buffer, 5, bytes), invalid_argument);
  EXPECT_ERROR(read_back(*device, buffer, ~std::uint64_t{0}, bytes), invalid_argument);
}

TEST_P(Conformance, ABufferOutlivesTheHandleOfItsDevice) {
  const Buffer buffer = uploaded("still here");
  device.reset();
  EXPECT_EQ(contents(*GetParam().open(), buffer), "still here");
}

TEST_P(Conformance, WrapsMemoryThatTheCallerOwns) {
  const Buffer owned = uploaded("......");
  const bool is_address = GetParam().name == "cpu" || GetParam().name.starts_with("cuda");
  Buffer inner{owned.handle, 3, nullptr, owned.offset_bytes};
  (is_address ? inner.handle : inner.offset_bytes) += 2;
  transfer(*staged("abc"), Direction::to_device, {{&inner, 0, 0, 3}});
  EXPECT_EQ(contents(*device, owned), "..abc.");
}

TEST_P(Conformance, StaysUsableAfterRunningOutOfMemory) {
  EXPECT_ERROR(device->allocate(std::uint64_t{1} << 60), out_of_memory);
  EXPECT_EQ(contents(*device, uploaded("fine")), "fine");
}

TEST_P(Conformance, ServesSeveralThreadsAtOnce) {
  std::vector<std::jthread> threads;
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    threads.emplace_back([this, seed] {
      for (std::size_t size = 1000; size <= 10000; size += 1000) {
        const std::string bytes = noise(size, seed);
        EXPECT_TRUE(same_bytes(contents(*device, uploaded(bytes)), bytes));
      }
    });
  }
}

TEST_P(Conformance, LoadsEveryLayoutBitForBit) {
  const Arrays arrays = arrays_of({12, 0, (2 * kMiB) + 4, 4, 70 * kKiB, 4096, 300 * kKiB});
  for (const Layout layout : kLayouts) {
    const Checkpoint checkpoint = open_arrays(arrays, layout);
    for (LoadOptions options : {least_budget(GetParam().name),
                                on_threads(GetParam().name, 3),
                                {.map_location = GetParam().name}}) {
      options.open_device = [this](std::string_view) { return device; };
      const Weights weights = checkpoint.load(options);
      EXPECT_TRUE(holds(weights, arrays)) << layout << " in " << options.transfer.host_budget;
      EXPECT_EQ(devices_of(weights), Strings(arrays.size(), GetParam().name));
    }
  }
}

}  // namespace
}  // namespace tensorlift::test
