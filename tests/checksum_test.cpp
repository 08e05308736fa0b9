// CRC-32: what it catches, and the ways to go without it.
#include "base/crc32.h"
#include "support/checks.h"

namespace tensorlift::test {
namespace {

Arrays checked_arrays() {
  return arrays_of({40, 48, 56, 600 * kKiB});
}

// Changes one bit of an array, both there and in the archive, whose checksum is then stale.
std::string damage(Arrays& arrays, std::size_t index, std::size_t byte,
                   Layout layout = Layout::zip) {
  std::string bytes = write_checkpoint(arrays, layout);
  std::string& data = arrays[index].data;
  bytes.at(bytes.find(data.substr(0, 32)) + byte) ^= 1;
  data.at(byte) ^= 1;
  return bytes;
}

TEST(Checksum, CoversEveryByteOfAnArchiveAndNoneOfOtherFormats) {
  for (const Layout layout : kLayouts) {
    const Checkpoint checkpoint = open_arrays(checked_arrays(), layout);
    const bool covered = layout != Layout::legacy && layout != Layout::safetensors;
    for (const TransferStats& stats : {checkpoint.verify(), checkpoint.load().stats,
                                       checkpoint.load(least_budget("cuda")).stats}) {
      EXPECT_EQ(stats.read_bytes, checkpoint.data_bytes()) << layout;
      EXPECT_EQ(stats.verified_bytes, covered ? checkpoint.data_bytes() : 0) << layout;
    }
  }
}

// The archive's writer uses zlib. These sizes lie around each stride of the vector code.
TEST(Checksum, AgreesWithZlibAtEverySizeAndAlignment) {
  std::vector<std::size_t> sizes;
  for (std::size_t size = 4; size < 1400; size += 4) sizes.push_back(size);
  const Checkpoint checkpoint = open_arrays(arrays_of(sizes), Layout::unaligned);
  EXPECT_EQ(checkpoint.verify().verified_bytes, checkpoint.data_bytes());
}

TEST(Checksum, OneWrongBitInAnyPieceNamesItsTensor) {
  const std::vector<std::pair<std::size_t, std::size_t>> places = {
      {1, 0}, {2, 55}, {3, 0}, {3, 300 * kKiB}, {3, (600 * kKiB) - 1}};
  for (const auto& [index, byte] : places) {
    Arrays arrays = checked_arrays();
    const Checkpoint checkpoint = open_bytes(damage(arrays, index, byte));
    const std::string name = arrays[index].name;
    EXPECT_ERROR(checkpoint.verify(), corrupt, kFileName, name, "CRC");
    EXPECT_ERROR(checkpoint.load(), corrupt, kFileName, name, "CRC");
    EXPECT_ERROR(checkpoint.load(least_budget("cuda")), corrupt, kFileName, name, "CRC");
    EXPECT_ERROR(checkpoint.load({.dtype = DType::float16}), corrupt, kFileName, name, "CRC");
  }
}

TEST(Checksum, CoversDeflatedRecords) {
  Arrays arrays = checked_arrays();
  // Deflate stores noise as it is, so the stream stays valid.
  const Checkpoint checkpoint = open_bytes(damage(arrays, 3, 100, Layout::deflated));
  EXPECT_ERROR(checkpoint.load(least_budget("cuda")), corrupt, kFileName, "layer3.weight", "CRC");
}

TEST(Checksum, IsSkippedOnRequest) {
  Arrays arrays = checked_arrays();
  const Weights weights = open_bytes(damage(arrays, 3, 5)).load({.transfer = {.verify = false}});
  EXPECT_TRUE(holds(weights, arrays));
  EXPECT_EQ(weights.stats.verified_bytes, 0U);
}

TEST(Checksum, DamageOutsideTheSelectionIsNoObstacle) {
  Arrays arrays = checked_arrays();
  const Checkpoint checkpoint = open_bytes(damage(arrays, 1, 5));
  EXPECT_TRUE(
      holds(checkpoint.load({.keys = Strings{"layer0", "layer2"}}), {arrays[0], arrays[2]}));
}

TEST(Checksum, AFileSavedWithoutThemLoads) {
  const Arrays arrays = checked_arrays();
  const Weights weights = open_bytes(write_zip(torch_members(arrays), {.checksums = false})).load();
  EXPECT_TRUE(holds(weights, arrays));
  EXPECT_EQ(weights.stats.verified_bytes, 0U);
}

TEST(Checksum, CoversThePickle) {
  std::string bytes = write_checkpoint(arrays_of({40}));
  bytes.at(bytes.find("layer0")) = 'p';
  EXPECT_ERROR(open_bytes(bytes), corrupt, kFileName, "data.pkl", "CRC");
  EXPECT_EQ(open_bytes(bytes, {.verify = false}).tensors().at(0).name, "payer0.weight");
}

TEST(ChecksumJoin, TakesLengthsBeyond32Bits) {
  constexpr std::size_t kRunBytes = 1000 * kMiB;
  std::uint32_t stepwise = 0x1234;
  for (int run = 0; run < 5; ++run) stepwise = crc32_join(stepwise, run == 4 ? 7 : 0, kRunBytes);
  EXPECT_EQ(crc32_join(0x1234, 7, 5 * kRunBytes), stepwise);
}

}  // namespace
}  // namespace tensorlift::test
