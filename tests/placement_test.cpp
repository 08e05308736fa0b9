// Which tensors a load takes, and where each goes.
#include "support/checks.h"
#include "support/pickle_writer.h"

namespace tensorlift::test {
namespace {

Arrays named_arrays(const Strings& names) {
  Arrays arrays;
  for (const std::string& name : names) arrays.push_back({name, noise(8, arrays.size())});
  return arrays;
}

TEST(MapLocation, ResolvesByTheMostSpecificRule) {
  const std::vector<std::array<const char*, 3>> cases = {
      {"cuda:0", "cpu", "cuda:0"},
      {"cpu:0", "cuda:1", "cpu"},
      {"meta", "cpu", "meta"},
      {"cuda:1=cpu", "cuda:1", "cpu"},
      {"cuda:1=cpu", "cuda:10", "cuda:10"},
      {"cuda=cpu", "cuda:3", "cpu"},
      {"cuda=cpu", "cudax:3", "cudax:3"},
      {"cuda=cpu,cuda:1=cuda:0", "cuda:1", "cuda:0"},
      {"cuda:1=cuda:0,cuda=cpu", "cuda:1", "cuda:0"},
      {"cuda:0=cuda:1,cuda:1=cuda:0", "cuda:0", "cuda:1"},
      {"cpu,cuda=cuda:0", "cuda:1", "cuda:0"},
      {"cuda=cuda:0,cpu", "mps", "cpu"},
  };
  for (const auto& [rules, saved, expected] : cases) {
    EXPECT_EQ(MapLocation(rules).resolve(saved), expected) << saved << " under " << rules;
  }
  EXPECT_EQ(MapLocation().resolve("cuda:1"), "cuda:1");
}

TEST(MapLocation, RefusesMalformedRules) {
  for (const char* rules : {"=", "cuda=", "=cpu", "a=b=c", "cpu,cuda", "cuda:", "cuda:x", "cuda:-1",
                            "cuda:0:0", "cuda:99999999999999999999", "cuda=cpu,,cpu", "c\npu"}) {
    EXPECT_ERROR(MapLocation{rules}, invalid_argument) << rules;
  }
}

TEST(MapLocation, NoticesRulesThatMatchNothing) {
  MapLocation rules;
  EXPECT_FALSE(rules.misses_all({"cpu"}));
  rules.add_rule("cuda", "cpu");
  EXPECT_TRUE(rules.misses_all({"cpu", "mps"}));
  EXPECT_FALSE(rules.misses_all({"cpu", "cuda:1"}));
  EXPECT_FALSE(MapLocation("cuda").misses_all({"cpu"}));
}

TEST(Placement, MetaReadsNoData) {
  const Spied file(arrays_of({40, 80}));
  const Weights weights = file.checkpoint.load({.map_location = "meta"});
  EXPECT_EQ(devices_of(weights), Strings(2, "meta"));
  EXPECT_EQ(weights.at("layer1.weight").info.size_bytes, 80U);
  EXPECT_EQ(file.source->reads, 0U);
}

TEST(DeviceMap, TheLongestDottedPrefixWinsAndTheRestFollowMapLocation) {
  const Arrays arrays = named_arrays({"h.1.w", "h.1.b", "h.10.w", "head"});
  const Checkpoint checkpoint = open_arrays(arrays);
  LoadOptions options{.map_location = "cuda:0",
                      .device_map = {{"h.1", "cuda:1"}, {"h.1.b", "cuda:0"}, {"h", "cpu"}}};
  const Weights weights = checkpoint.load(options);
  EXPECT_EQ(devices_of(weights), (Strings{"cuda:1", "cuda:0", "cpu", "cuda:0"}));
  EXPECT_TRUE(holds(weights, arrays));
  options.device_map.emplace_back("", "meta");
  EXPECT_EQ(devices_of(checkpoint.load(options)), (Strings{"cuda:1", "cuda:0", "cpu", "meta"}));
}

TEST(Placement, BookkeepingSavedFromTheCpuStaysThereOnRequest) {
  const Checkpoint checkpoint = open_arrays({{"state.0.step", noise(4)},
                                             {"state.0.exp_avg", noise(4)},
                                             {"state.1.step", noise(4), DType::float32, "cuda:1"},
                                             {"rng_state", noise(5056), DType::uint8}});
  EXPECT_EQ(devices_of(checkpoint.load({.map_location = "cuda:0"})), Strings(4, "cuda:0"));
  EXPECT_EQ(devices_of(checkpoint.load({.map_location = "cuda:0", .bookkeeping_on_cpu = true})),
            (Strings{"cpu", "cuda:0", "cuda:0", "cpu"}));
}

TEST(Keys, SelectByNameOrDottedPrefixInTheFilesOrder) {
  const Arrays arrays = named_arrays({"h.1.w", "h.1.b", "h.10.w", "head"});
  const Checkpoint checkpoint = open_arrays(arrays);
  EXPECT_TRUE(holds(checkpoint.load({.keys = Strings{"head", "h.1", "h.1.b"}}),
                    {arrays[0], arrays[1], arrays[3]}));
  EXPECT_TRUE(holds(checkpoint.load({.keys = Strings{}}), {}));
  EXPECT_ERROR(checkpoint.load({.keys = Strings{"hea"}}), invalid_argument, kFileName, "\"hea\"");
  EXPECT_ERROR(checkpoint.load().at("tail"), invalid_argument, "tail");
}

TEST(Keys, TheRestIsNeitherReadNorPlaced) {
  Arrays arrays = arrays_of({40, 2 * kMiB, 40});
  arrays[1].device = "cuda:7";
  const Spied file(arrays);
  const Weights weights = file.checkpoint.load({.keys = Strings{"layer0", "layer2"}});
  EXPECT_TRUE(holds(weights, {arrays[0], arrays[2]}));
  EXPECT_LT(file.source->read_bytes, 64 * kKiB);
}

TEST(Placement, ViewsOfOneStorageShareOneBuffer) {
  const std::string storage = pickled::storage("FloatStorage", "0", 12);
  const std::string views = pickled::dict({{"all", pickled::tensor(storage, 0, {3, 4}, {4, 1})},
                                           {"column", pickled::tensor(storage, 1, {3}, {4})}});
  const Checkpoint checkpoint = open_bytes(write_zip(torch_members(views, {noise(48)})));
  const Weights weights = checkpoint.load({.map_location = "cuda"});
  EXPECT_EQ(weights.at("column").buffer.handle, weights.at("all").buffer.handle);
  EXPECT_EQ(weights.stats.read_bytes, 48U);
  EXPECT_TRUE(same_bytes(contents(weights.at("column")), noise(48)));
}

}  // namespace
}  // namespace tensorlift::test
