// Fuzzes GGUF, in one file or split.
#include "fuzz/exercise.h"

using namespace tensorlift::test;

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  const Folder folder = unpack({data, size});
  if (!folder.empty() && family_of(folder.begin()->second) == Family::gguf) {
    exercise(folder, folder.begin()->first);
  }
  return 0;
}
