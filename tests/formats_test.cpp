// What each format says about its tensors.
#include <algorithm>

#include "support/checks.h"
#include "support/pickle_writer.h"

namespace tensorlift::test {
namespace {

using Dimensions = std::vector<std::int64_t>;

TEST(Formats, AreRecognisedByContentAndListedWithoutReadingData) {
  const Arrays arrays = {{"w", noise(4 * kMiB)}, {"ids", noise(24), DType::int64}};
  const std::vector<std::pair<Layout, Format>> cases = {{Layout::zip64, Format::zip},
                                                        {Layout::legacy, Format::legacy},
                                                        {Layout::safetensors, Format::safetensors}};
  for (const auto& [layout, format] : cases) {
    const auto source = std::make_shared<SpySource>(write_checkpoint(arrays, layout));
    const Checkpoint checkpoint = Checkpoint::open(source);
    const TensorInfo ids = checkpoint.tensors().at(1);
    EXPECT_EQ(checkpoint.format(), format);
    EXPECT_EQ(checkpoint.data_bytes(), (4 * kMiB) + 24);
    EXPECT_EQ(ids.name, "ids");
    EXPECT_EQ(ids.dtype, DType::int64);
    EXPECT_EQ(ids.shape, Dimensions{3});
    EXPECT_EQ(ids.saved_device, "cpu");
    EXPECT_LT(source->read_bytes, 256 * kKiB) << layout;
  }
}

TEST(Formats, ListNestedNamesViewsDevicesAndGlobals) {
  using namespace pickled;
  const std::string floats = storage("FloatStorage", "0", 12, "cuda:1");
  const std::string meta =
      call(global("torch._utils", "_rebuild_meta_tensor_no_storage"),
           {global("torch", "float16"), tuple({integer(5)}), tuple({integer(1)}), "\x89"});
  const std::string value =
      dict({{"pair", list({tensor(floats, 0, {4, 3}, {1, 4}), tensor(floats, 2, {7}, {0})})},
            {"hook", call(global("hooks", "run"), {text("never called")})},
            {"short", tensor(storage("UntypedStorage", "1", 6), 1, {2}, {1}, "uint16")},
            {"absent", meta}});
  const Checkpoint checkpoint = open_bytes(write_zip(torch_members(value, {noise(48), noise(6)})));
  EXPECT_EQ(names_of(checkpoint.load({.map_location = "cpu"})),
            (Strings{"pair.0", "pair.1", "short", "absent"}));

  const std::vector<TensorInfo> tensors = checkpoint.tensors();
  ASSERT_EQ(tensors.size(), 4U);
  EXPECT_EQ(tensors[0].strides, (Dimensions{1, 4}));
  EXPECT_EQ(tensors[1].offset, 2U);
  EXPECT_EQ(tensors[1].size_bytes, 28U);
  EXPECT_EQ(tensors[1].storage, tensors[0].storage);
  EXPECT_NE(tensors[2].storage, tensors[0].storage);
  EXPECT_EQ(tensors[2].dtype, DType::uint16);
  EXPECT_FALSE(tensors[3].storage);
  EXPECT_EQ(checkpoint.data_bytes(), 54U);
  EXPECT_EQ(checkpoint.saved_devices(), (Strings{"cuda:1", "cpu"}));
  EXPECT_EQ(std::ranges::count(checkpoint.globals(), "hooks.run"), 1);
  EXPECT_TRUE(std::ranges::is_sorted(checkpoint.globals()));
}

TEST(Zip, MayBeFlatReorderedAndHaveStrays) {
  const Arrays arrays = arrays_of({40, 300 * kKiB, 80});
  std::vector<Member> members = torch_members(arrays);
  for (Member& member : members) member.name.erase(0, member.name.find('/') + 1);
  members.push_back({"__MACOSX/data.pkl", "a stray"});
  std::ranges::reverse(members);
  EXPECT_TRUE(holds(open_bytes(write_zip(members)).load(least_budget("cuda")), arrays));
}

TEST(Zip, BigEndianDataIsSwappedAfterItsChecksum) {
  const Arrays arrays = {{"bytes", noise(3), DType::uint8},
                         {"halves", noise(6), DType::float16},
                         {"longs", noise(600 * kKiB), DType::int64},
                         {"complex", noise(16), DType::complex64}};
  const std::array<std::ptrdiff_t, 4> widths = {1, 2, 8, 4};
  Arrays swapped = arrays;
  for (std::size_t i = 0; i < swapped.size(); ++i) {
    for (auto at = swapped[i].data.begin(); at != swapped[i].data.end(); at += widths.at(i)) {
      std::reverse(at, at + widths.at(i));
    }
  }
  std::vector<Member> members = torch_members(swapped);
  members.push_back({"archive/byteorder", "big"});
  for (const bool deflate : {false, true}) {
    const Checkpoint checkpoint = open_bytes(write_zip(members, {.deflate = deflate}));
    EXPECT_TRUE(holds(checkpoint.load(), arrays));
    EXPECT_TRUE(holds(checkpoint.load(least_budget("cuda")), arrays));
  }
}

TEST(Legacy, ATensorsOffsetIsRelativeToItsStorageView) {
  using namespace pickled;
  const std::string view = tuple({text("view"), integer(2), integer(5)});
  const std::string value = tensor(storage("ByteStorage", "0", 8, "cpu", view), 1, {3}, {1});
  const Weights weights = open_bytes(write_legacy(value, {{"", "abcdefgh", DType::uint8}})).load();
  const Tensor& loaded = weights.tensors.at(0);
  EXPECT_EQ(contents(loaded).substr(loaded.info.offset, 3), "def");
}

TEST(Tar, Loads) {
  const Arrays arrays = arrays_of({40, 300 * kKiB});
  const Checkpoint checkpoint = open_bytes(write_tar(arrays));
  EXPECT_EQ(checkpoint.format(), Format::tar);
  EXPECT_TRUE(holds(checkpoint.load(least_budget("cuda")), arrays));
}

TEST(Safetensors, GivesContiguousStridesAndMetadata) {
  const Checkpoint checkpoint = open_bytes(write_safetensors(
      R"({"__metadata__":{"a":"b"},"w":{"dtype":"F16","shape":[2,3,4],"data_offsets":[0,48]}}  )",
      noise(48)));
  EXPECT_EQ(checkpoint.tensors().at(0).strides, (Dimensions{12, 4, 1}));
  EXPECT_EQ(checkpoint.metadata(), (std::map<std::string, std::string>{{"a", "b"}}));
}

class Sharded : public testing::Test {
 protected:
  std::string write_index(const std::string& second_shard) const {
    return folder.write(
        "model.safetensors.index.json",
        R"({"weight_map":{"layer0.weight":"one","layer1.weight":")" + second_shard + "\"}}");
  }

  TempFolder folder;
  Arrays arrays = arrays_of({40, 80});
  std::string one = folder.write("one", write_checkpoint({arrays[0]}, Layout::safetensors));
  std::string two = folder.write("two", write_checkpoint({arrays[1]}));
};

TEST_F(Sharded, LoadsFromItsIndexOrItsFolder) {
  EXPECT_TRUE(holds(Checkpoint::open(write_index("two")).load(least_budget("cuda")), arrays));
  EXPECT_TRUE(holds(Checkpoint::open(folder.path()).load(), arrays));
}

TEST_F(Sharded, AnErrorNamesTheShard) {
  std::string bytes = write_checkpoint({arrays[1]});
  bytes.at(bytes.find(arrays[1].data)) ^= 1;
  folder.write("two", bytes);
  EXPECT_ERROR(Checkpoint::open(write_index("two")).load(), corrupt, two, "layer1.weight", "CRC");
  EXPECT_ERROR(Checkpoint::open(write_index("three")), corrupt, "three", "missing");
  EXPECT_ERROR(Checkpoint::open(write_index("one")), corrupt, "layer1.weight", "missing");
}

TEST_F(Sharded, CannotNameAPathOutsideItsFolder) {
  const std::string roundabout = "../" + folder.path().filename().string() + "/two";
  EXPECT_ERROR(Checkpoint::open(write_index((folder.path() / "two").generic_string())), refused,
               "outside");
  EXPECT_ERROR(Checkpoint::open(write_index(roundabout)), refused, "outside");
}

}  // namespace
}  // namespace tensorlift::test
