// A conversion that stops while it replaces an older one.
#include <filesystem>

#include "platform/path.h"
#include "support/checks.h"

namespace tensorlift::test {
namespace {

class Reconversion : public testing::Test {
 protected:
  void SetUp() override {
    open_arrays(arrays_of({8, 8, 8})).convert(output, {.max_shard_bytes = 8});
    folder.write("pytorch_model.bin", write_checkpoint(arrays_of({4})));
  }

  // A folder takes the second shard's name once all three are being written, so that the
  // conversion fails after it has replaced the first.
  void fail_halfway() const {
    const std::filesystem::path second = folder.path() / "model-00002-of-00003.safetensors";
    int started = 0;
    ConvertOptions options{.max_shard_bytes = 16};
    options.transfer.progress = [&](std::uint64_t done_bytes, std::uint64_t /*total_bytes*/) {
      if (done_bytes != 0 || ++started != 3) return;
      std::filesystem::remove(second);
      std::filesystem::create_directory(second);
    };
    EXPECT_TRUE(error_of([&] { open_arrays(next).convert(output, options); }));
    std::filesystem::remove(second);
  }

  TempFolder folder;
  std::filesystem::path output = folder.path() / "model.safetensors";
  Arrays next = arrays_of({16, 16, 16});
};

TEST_F(Reconversion, ThatStopsHalfwayLeavesAnErrorRatherThanAMixOrAnOlderFile) {
  fail_halfway();
  EXPECT_ERROR(Checkpoint::open(folder.path()), corrupt, "interrupted", "run it again");
}

TEST_F(Reconversion, ClearsWhatAnInterruptedOneLeft) {
  fail_halfway();
  EXPECT_EQ(open_arrays(next).convert(output).removed.size(), 3U);
  EXPECT_TRUE(holds(Checkpoint::open(folder.path()).load(), next));
  EXPECT_EQ(list_folder(folder.path()).size(), 2U);
}

}  // namespace
}  // namespace tensorlift::test
