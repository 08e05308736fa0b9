// Fuzzes folders of torch.distributed.checkpoint.
#include "fuzz/exercise.h"

using namespace tensorlift::test;

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  const Folder folder = unpack({data, size});
  exercise(folder, folder.contains(".metadata") ? ".metadata" : "__0.metadata");
  return 0;
}
