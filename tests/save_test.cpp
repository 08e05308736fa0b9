// The engine run backwards, conversion, and files that are rewritten while they are needed.
#include "api/save.h"
#include "driver/control.h"
#include "support/checks.h"
#include "support/raw_gpu.h"

namespace tensorlift::test {
namespace {

class Save : public testing::Test {
 protected:
  // Saves the loaded arrays as `path`.
  void save_from(const Weights& weights, const TransferOptions& options) {
    std::vector<CopyOut> copies;
    for (const Tensor& tensor : weights.tensors) {
      copies.push_back({tensor.info.name, tensor.device.get(), tensor.buffer, 0});
    }
    const auto file = replace_file(path);
    save_zip(*file, torch_members(arrays).at(0).data, copies, options);
    file->commit();
  }

  std::ptrdiff_t files_in_folder() const {
    return std::distance(std::filesystem::directory_iterator(path.parent_path()), {});
  }

  TempFolder folder;
  Arrays arrays = arrays_of({40, 8, (2 * kMiB) + 12, 0, 20 * kKiB});
  Arrays old = arrays_of({16});
  std::filesystem::path path = folder.write(kFileName, write_checkpoint(old));
};

TEST_F(Save, WritesEveryByteWithItsChecksumInsideTheBudget) {
  for (const char* device : {"cpu", "cuda"}) {
    const Weights weights = open_arrays(arrays).load({.map_location = device});
    for (const auto& options : {least_budget(device), on_threads(device, 3)}) {
      substitute::reset();
      save_from(weights, options.transfer);
      EXPECT_LE(substitute::report().peak_pinned_bytes, options.transfer.host_budget);
      const Weights saved = Checkpoint::open(path).load();
      EXPECT_TRUE(holds(saved, arrays));
      EXPECT_EQ(saved.stats.verified_bytes, saved.stats.read_bytes);
    }
  }
}

TEST_F(Save, AFailedDriverCallLeavesTheOldFileOrAWholeNewOne) {
  const Weights weights = open_arrays(arrays).load({.map_location = "cuda"});
  const std::string held = held_beyond_pool();
  std::uint64_t errors = 0;
  for (std::uint64_t failing = 1;; ++failing) {
    SCOPED_TRACE("call " + std::to_string(failing));
    folder.write(kFileName, write_checkpoint(old));
    substitute::reset({.fail_call = failing});
    const auto error = error_of([&] { save_from(weights, on_threads("cuda", 2).transfer); });
    const substitute::Report report = substitute::report();
    substitute::reset();
    errors += error ? 1U : 0U;
    ASSERT_EQ(report.misuses, Strings());
    ASSERT_TRUE(holds(Checkpoint::open(path).load(), error ? old : arrays));
    ASSERT_EQ(held_beyond_pool(), held);
    ASSERT_EQ(files_in_folder(), 1);
    if (report.failed_function.empty()) break;
  }
  EXPECT_GT(errors, 10U);
}

TEST_F(Save, ConvertsEachLayoutToShardsThatLoadTheSame) {
  for (const Layout layout : kLayouts) {
    const auto checkpoint = Checkpoint::open(folder.write("in", write_checkpoint(arrays, layout)));
    const Converted converted =
        checkpoint.convert(path.parent_path() / "out.safetensors",
                           {.max_shard_bytes = kMiB, .transfer = on_threads("cpu", 2).transfer});
    ASSERT_EQ(converted.files.size(), 4U);
    EXPECT_TRUE(holds(Checkpoint::open(converted.files.back()).load(), arrays));
  }
}

}  // namespace
}  // namespace tensorlift::test
