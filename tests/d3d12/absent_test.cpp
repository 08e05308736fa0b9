// A build without Direct3D 12's headers.
#include "support/conformance.h"

namespace tensorlift::test {
namespace {

INSTANTIATE_TEST_SUITE_P(D3D12, Conformance, testing::Values(Backend{"d3d12:0"}));

TEST(D3D12, SaysWhatTheBuildLacks) {
  EXPECT_ERROR(open_device("d3d12"), unavailable, "headers", "vkd3d");
}

}  // namespace
}  // namespace tensorlift::test
