// A conversion that stops while it replaces an older one.
#include <filesystem>

#include "formats/json.h"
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
  void fail_halfway(const Checkpoint& source, std::uint64_t shard_bytes) const {
    const std::filesystem::path second = folder.path() / "model-00002-of-00003.safetensors";
    int started = 0;
    ConvertOptions options{.max_shard_bytes = shard_bytes};
    options.transfer.progress = [&](std::uint64_t done_bytes, std::uint64_t /*total_bytes*/) {
      if (done_bytes != 0 || ++started != 3) return;
      // Windows would keep the name of a file that is removed while open.
      std::filesystem::rename(second, folder.path() / "aside");
      std::filesystem::remove(folder.path() / "aside");
      std::filesystem::create_directory(second);
    };
    EXPECT_TRUE(error_of([&] { source.convert(output, options); }));
    std::filesystem::remove(second);
  }

  TempFolder folder;
  std::filesystem::path output = folder.path() / "model.safetensors";
  Arrays next = arrays_of({16, 16, 16});
};

TEST_F(Reconversion, ThatStopsHalfwayLeavesAnErrorRatherThanAMixOrAnOlderFile) {
  fail_halfway(open_arrays(next), 16);
  EXPECT_ERROR(Checkpoint::open(folder.path()), corrupt, "interrupted", "run it again");
}

TEST_F(Reconversion, ClearsWhatAnInterruptedOneLeft) {
  fail_halfway(open_arrays(next), 16);
  EXPECT_EQ(open_arrays(next).convert(output).removed.size(), 3U);
  EXPECT_TRUE(holds(Checkpoint::open(folder.path()).load(), next));
  EXPECT_EQ(list_folder(folder.path()).size(), 2U);
}

TEST_F(Reconversion, OntoItselfThatStopsHalfwaySaysHowToFinish) {
  fail_halfway(Checkpoint::open(folder.path()), 8);
  EXPECT_ERROR(Checkpoint::open(folder.path()), corrupt, "interrupted", "renames_left");
  std::vector<std::pair<std::string, std::string>> renames;
  {
    const auto index = open_file(folder.path() / "model.safetensors.index.json");
    walk_json(*index, 0, index->size(), "the index", [&](const JsonEvent& event) {
      if (event.path.size() == 2 && event.path[0] == "renames_left") {
        renames.emplace_back(event.path[1], event.text);
      }
    });
  }
  for (const auto& [from, to] : renames) {
    if (kind_of(folder.path() / from) != PathKind::file) continue;
    std::filesystem::remove(folder.path() / to);
    std::filesystem::rename(folder.path() / from, folder.path() / to);
  }
  EXPECT_TRUE(holds(Checkpoint::open(folder.path()).load(), arrays_of({8, 8, 8})));
}

}  // namespace
}  // namespace tensorlift::test
