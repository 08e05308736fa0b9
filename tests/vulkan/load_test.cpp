// Whole loads: a tensor far larger than the budget, and the example.
#include <algorithm>
#include <cstdio>

#include "machines.h"
#include "support/pickle_writer.h"

namespace tensorlift::test {
namespace {

TEST_P(Vulkan, StagingStaysWithinTheBudgetForAGibibyte) {
  constexpr std::uint64_t kSizeBytes = 1024 * kMiB;
  const std::string size = std::to_string(kSizeBytes);
  const std::string head = write_safetensors(
      R"({"w":{"dtype":"U8","shape":[)" + size + R"(],"data_offsets":[0,)" + size + "]}}", "");
  SparseBytes runs = {{0, head}};
  const std::array<std::uint64_t, 3> offsets = {0, (500 * kMiB) - 7, kSizeBytes - 100};
  for (const std::uint64_t offset : offsets) runs[head.size() + offset] = noise(100, offset);
  LoadOptions options = loading_onto(device);
  options.transfer = {.host_budget = 8 * kMiB, .threads = 4};
  const Weights weights = Checkpoint::open(std::make_shared<SpySource>(runs)).load(options);
  empty_cache();
  EXPECT_EQ(driver.held_bytes(), kSizeBytes);
  EXPECT_GT(driver.peak_bytes, kSizeBytes);
  EXPECT_LE(driver.peak_bytes, kSizeBytes + options.transfer.host_budget);
  for (const std::uint64_t offset : offsets) {
    Buffer part = weights.at("w").buffer;
    part.offset_bytes += offset;
    part.size_bytes = 100;
    EXPECT_TRUE(same_bytes(contents(*device, part), noise(100, offset)));
  }
}

// Runs the example with the validation layers, which print their messages.
std::string run_example(const std::string& file, const std::string& variables) {
  const std::string command = variables + " VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation " +
                              "\"$TENSORLIFT_VULKAN_EXAMPLE\" '" + file + "' 2>&1; echo status $?";
  // NOLINTNEXTLINE(bugprone-command-processor): the command is the test's own.
  const std::unique_ptr<FILE, int (*)(FILE*)> pipe(popen(command.c_str(), "r"), pclose);
  std::string output;
  for (int c = 0; (c = std::fgetc(pipe.get())) != EOF;) output += static_cast<char>(c);
  return output;
}

TEST_P(Vulkan, TheExamplesShaderGetsTheResultOfTheCpu) {
  std::vector<float> values;
  for (const char byte : noise(20000)) values.push_back(static_cast<float>(byte) / 100);
  const auto matrix = [](const char* key, std::uint64_t offset, std::uint64_t row_stride,
                         std::uint64_t column_stride) {
    return pickled::tensor(pickled::storage("FloatStorage", key, 20000), offset, {100, 150},
                           {row_stride, column_stride});
  };
  const std::string first = packed(values);
  std::ranges::reverse(values);
  const TempFolder folder;
  const std::string file = folder.write(
      kFileName, write_zip(torch_members(pickled::dict({{"plain", matrix("0", 0, 150, 1)},
                                                        {"transposed", matrix("1", 3, 1, 100)}}),
                                         {first, packed(values)})));
  for (const char* variables : {"", "TENSORLIFT_VULKAN_STAGING=1"}) {
    EXPECT_EQ(run_example(file, variables),
              "plain: 100 of 100 rows match\ntransposed: 100 of 100 rows match\nstatus 0\n");
  }
  EXPECT_TRUE(mentions(run_example(file, "VK_ICD_FILENAMES=" + file + ".absent"),
                       {"\"vulkan\" is not available", "finds no driver", "status 1"}));
}

}  // namespace
}  // namespace tensorlift::test
