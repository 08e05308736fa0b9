// The messages that the Python package shares with the core.
#include "placement/advice.h"

#include "base/dtype_traits.h"
#include "support/checks.h"

namespace tensorlift::test {
namespace {

TEST(Advice, OffersTheFirstAcceleratorAndTheCpu) {
  EXPECT_EQ(absent_device_advice({"cuda:7", "cpu"}, {"cpu", "dml:0", "cuda:0"}),
            R"(the file was saved from "cuda:7", "cpu", and the devices here are cpu, dml:0, )"
            R"(cuda:0; load it with map_location="dml:0" or map_location="cpu")");
  EXPECT_EQ(absent_device_advice({}, {"cpu"}),
            "the file was saved from no device, and the devices here are cpu; load it with "
            R"(map_location="cpu")");
}

TEST(Advice, ShowsSixteenTags) {
  EXPECT_EQ(absent_device_advice(Strings(17, "a"), {"cpu"}),
            absent_device_advice(Strings(16, "a"), {"cpu"}));
  EXPECT_NE(absent_device_advice(Strings(16, "a"), {"cpu"}),
            absent_device_advice(Strings(15, "a"), {"cpu"}));
}

TEST(Advice, ListsTheDtypesThatALoadCanCastTo) {
  EXPECT_NO_THROW(check_cast_target("bfloat16"));
  for (const std::string name : {"int8", "nonsense"}) {
    EXPECT_ERROR(check_cast_target(name), invalid_argument,
                 "cannot cast to " + name + "; dtype takes float64, float32, float16 or bfloat16");
  }
}

}  // namespace
}  // namespace tensorlift::test
