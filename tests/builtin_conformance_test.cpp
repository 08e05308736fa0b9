// The conformance suite on the CPU and on CUDA. Linked with the substitute driver, and without it.
#include "support/conformance.h"

namespace tensorlift::test {

INSTANTIATE_TEST_SUITE_P(Host, Conformance, testing::Values(Backend{"cpu"}));
INSTANTIATE_TEST_SUITE_P(Cuda, Conformance, testing::Values(Backend{"cuda:0"}));

}  // namespace tensorlift::test
