// Fuzzes folders of DeepSpeed ZeRO. The input has each file's pickle, which is zipped here.
#include "fuzz/exercise.h"

using namespace tensorlift::test;

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  Folder folder = unpack({data, size});
  for (auto& [name, contents] : folder) contents = archive_around(contents);
  exercise(folder, "zero_pp_rank_0_mp_rank_00_optim_states.pt");
  return 0;
}
