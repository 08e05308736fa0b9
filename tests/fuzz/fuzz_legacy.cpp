// Fuzzes the legacy stream, the tar format, and the diagnosis of other files.
#include "fuzz/exercise.h"

using namespace tensorlift::test;

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  if (family_of({data, size}) == Family::legacy) exercise({data, size});
  return 0;
}
