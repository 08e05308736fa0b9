// Fuzzes .pt2 archives. The input has their records, which are zipped here.
#include "fuzz/exercise.h"
#include "support/zip_writer.h"

using namespace tensorlift::test;

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  std::vector<Member> members = {{"a/archive_format", "pt2"}};
  for (const auto& [name, contents] : unpack({data, size})) members.push_back({name, contents});
  exercise(write_zip(members));
  return 0;
}
