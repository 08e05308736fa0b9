// Files that are cut, changed or inconsistent.
#include "base/limits.h"
#include "support/checks.h"
#include "support/pickle_writer.h"

namespace tensorlift::test {
namespace {

class Damage : public testing::TestWithParam<Layout> {
 protected:
  Arrays arrays = arrays_of({24, 0, 40});
  std::string bytes = write_checkpoint(arrays, GetParam());
};

TEST_P(Damage, ACutAtAnyByteIsFoundOnOpening) {
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_ERROR(open_bytes(bytes.substr(0, size)), corrupt, kFileName,
                 size == 0 ? "empty" : "truncated")
        << "cut at " << size;
  }
}

TEST_P(Damage, AChangeToAnyByteGivesAnErrorOrWeights) {
  const bool has_checksums = GetParam() != Layout::legacy && GetParam() != Layout::safetensors;
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    std::string changed = bytes;
    changed[at] = static_cast<char>(~changed[at]);
    const auto error = error_of([&] {
      const Weights weights = open_bytes(changed).load(least_budget("cpu"));
      EXPECT_TRUE(!has_checksums || holds(weights, arrays)) << "byte " << at;
    });
    EXPECT_TRUE(!error || is_error(error, error->kind(), {kFileName})) << "byte " << at;
  }
}

INSTANTIATE_TEST_SUITE_P(Layouts, Damage, testing::ValuesIn(kLayouts));

TEST(DamagedTar, ACutBeforeItsLastPaddingIsFoundOnOpening) {
  const std::string bytes = write_tar(arrays_of({24}));
  for (std::size_t size = 0; size <= bytes.find_last_not_of('\0'); ++size) {
    EXPECT_ERROR(open_bytes(bytes.substr(0, size)), corrupt, kFileName) << "cut at " << size;
  }
}

TEST(DamagedZip, RecordsMustMatchTheirStorages) {
  std::vector<Member> members = torch_members(arrays_of({40}));
  members[1].data += "more";
  EXPECT_ERROR(open_bytes(write_zip(members)), corrupt, "layer0.weight", "44", "40");
  members[1].name = "archive/data/9";
  EXPECT_ERROR(open_bytes(write_zip(members)), corrupt, "layer0.weight", "missing");
  members.push_back(members[0]);
  EXPECT_ERROR(open_bytes(write_zip(members)), corrupt, "two records");
}

TEST(DamagedZip, APickleThatInflatesTooFarIsRefusedUnread) {
  std::string bytes = write_zip({{"a/data.pkl", noise(128 * kKiB)}}, {.deflate = true});
  bytes.replace(bytes.rfind("PK\1\2") + 24, 4, little_endian(2 * limits::kInflateFreeBytes, 4));
  EXPECT_ERROR(open_bytes(bytes), limit, "data.pkl");
}

TEST(DamagedTensor, MustLieInsideItsStorage) {
  using Sizes = std::vector<std::uint64_t>;
  const auto open_view = [](std::uint64_t offset, const Sizes& shape, const Sizes& strides) {
    const std::string storage = pickled::storage("FloatStorage", "0", 6);
    open_bytes(
        write_zip(torch_members(pickled::tensor(storage, offset, shape, strides), {noise(24)})));
  };
  const std::uint64_t huge = std::uint64_t{1} << 62;
  const std::uint64_t minus_one = ~std::uint64_t{0};
  EXPECT_FALSE(error_of([&] { open_view(0, {2, 3}, {3, 1}); }));
  EXPECT_ERROR(open_view(1, {2, 3}, {3, 1}), corrupt, "28", "24");
  EXPECT_ERROR(open_view(0, {2, 3}, {1}), corrupt);
  EXPECT_ERROR(open_view(1, {2}, {minus_one}), corrupt);
  EXPECT_ERROR(open_view(0, {5}, {huge}), corrupt);
  EXPECT_ERROR(open_view(0, {huge, 4}, {0, 0}), corrupt);
  EXPECT_ERROR(open_view(huge, {1}, {1}), corrupt);
  const Sizes ones(limits::kRank + 1, 1);
  EXPECT_ERROR(open_view(0, ones, ones), limit, "dimensions");
}

TEST(DamagedSafetensors, OffsetsMustCoverTheDataExactly) {
  const auto open_with = [](const std::string& shape, const std::string& offsets) {
    open_bytes(write_safetensors(
        R"({"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]},"b":{"dtype":"U8","shape":)" +
            shape + R"(,"data_offsets":)" + offsets + "}}",
        "12345678"));
  };
  EXPECT_FALSE(error_of([&] { open_with("[4]", "[4,8]"); }));
  EXPECT_ERROR(open_with("[5]", "[3,8]"), corrupt, "\"b\"", "overlap");
  EXPECT_ERROR(open_with("[3]", "[5,8]"), corrupt, "\"b\"", "gap");
  EXPECT_ERROR(open_with("[4]", "[8,4]"), corrupt, "\"b\"", "backwards");
  EXPECT_ERROR(open_with("[5]", "[4,8]"), corrupt, "\"b\"", "shape");
  EXPECT_ERROR(open_with("[-4]", "[4,8]"), corrupt, "\"b\"", "shape");
  EXPECT_ERROR(open_with("[4611686018427387905,4]", "[4,8]"), corrupt, "\"b\"");
  EXPECT_ERROR(open_with("[3]", "[4,7]"), corrupt, "offsets end");
}

TEST(DamagedSafetensors, TheHeaderHasLimits) {
  EXPECT_ERROR(open_bytes(little_endian(limits::kJsonBytes + 1, 8) + "{}"), limit, "header");
  const std::string deep = R"({"w":{"extra":)" + std::string(limits::kJsonDepth, '[');
  EXPECT_ERROR(open_bytes(write_safetensors(deep, "")), limit, "nests");
}

}  // namespace
}  // namespace tensorlift::test
