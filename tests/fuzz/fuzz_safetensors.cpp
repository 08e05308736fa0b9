// Fuzzes the safetensors format.
#include "fuzz/exercise.h"

using namespace tensorlift::test;

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  if (family_of({data, size}) == Family::safetensors) exercise({data, size});
  return 0;
}
