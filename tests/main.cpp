// Runs the tests, and fails any that misuses the substitute driver or leaks its resources.
#include "driver/control.h"
#include "support/checks.h"

namespace {

class DriverAudit : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override { substitute::reset(); }

  void OnTestEnd(const testing::TestInfo& /*test*/) override {
    tensorlift::empty_cache();
    EXPECT_EQ(substitute::report().misuses, tensorlift::test::Strings());
    EXPECT_EQ(substitute::held(), "");
  }
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new DriverAudit);
  // The library initialises the driver once, and remembers a failure: keep that call out of the
  // tests that fail every call in turn.
  tensorlift::list_backends();
  return RUN_ALL_TESTS();
}
