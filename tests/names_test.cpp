// Sizes and dtypes as text, and the wording of errors.
#include "support/checks.h"

namespace tensorlift::test {
namespace {

TEST(ParseSize, TakesDecimalAndBinaryUnits) {
  const std::vector<std::pair<const char*, std::uint64_t>> cases = {{"0", 0},
                                                                    {"4096", 4096},
                                                                    {"12B", 12},
                                                                    {"2kB", 2000},
                                                                    {"2KiB", 2 * kKiB},
                                                                    {"256MiB", 256 * kMiB},
                                                                    {" 3 mib ", 3 * kMiB},
                                                                    {"1.5 GB", 1'500'000'000},
                                                                    {"8GiB", 8 * kKiB * kMiB},
                                                                    {"1TiB", kMiB * kMiB}};
  for (const auto& [text, size] : cases) EXPECT_EQ(parse_size(text), size) << text;
}

TEST(ParseSize, RefusesAllElse) {
  for (const char* text :
       {"", "MiB", "-1", "1e3", "0x10", "1 2", "1XB", "1MiBs", "nan", "inf", "99999999999TiB"}) {
    EXPECT_ERROR(parse_size(text), invalid_argument, text, "256MiB");
  }
}

TEST(DTypeNames, ParseBackToTheirDtypes) {
  for (int code = 0; code <= static_cast<int>(DType::bits1x8); ++code) {
    const auto dtype = static_cast<DType>(code);
    EXPECT_EQ(parse_dtype(to_string(dtype)), dtype);
  }
  EXPECT_EQ(parse_dtype("bool"), DType::boolean);
  EXPECT_FALSE(parse_dtype("float33"));
  EXPECT_FALSE(parse_dtype(""));
}

TEST(Errors, NameTheInnermostFileOnce) {
  const Error error = Error(ErrorKind::io, "lost", 5).about("w").in_file("a\n.pt").in_file("index");
  EXPECT_STREQ(error.what(), R"(a\n.pt: w: lost)");
  EXPECT_EQ(error.system_code(), 5);
}

TEST(Errors, EscapeTextFromTheFile) {
  const Arrays arrays = {{"a\nb\x1b[2J", noise(40)}};
  std::string bytes = write_checkpoint(arrays);
  bytes.at(bytes.find(arrays[0].data)) ^= 1;
  EXPECT_ERROR(open_bytes(bytes).load(), corrupt, R"(a\nb\x1b[2J)");
}

}  // namespace
}  // namespace tensorlift::test
