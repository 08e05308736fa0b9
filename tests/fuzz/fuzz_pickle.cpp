// Fuzzes the pickle reader, and the search for tensors in the graph that it gives.
#include "fuzz/exercise.h"
#include "pickle/reader.h"
#include "support/zip_writer.h"
#include "tensorlift/error.h"

using namespace tensorlift;

namespace {

// make_seeds.py gives most storages this size, so that its pickles find their records here.
constexpr std::size_t kStorageBytes = 48;

bool parses(std::string_view bytes) {
  Cursor cursor(bytes, "the pickle");
  pickle::Graph graph;
  try {
    graph.items(pickle::read(cursor, graph));
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  if (!parses({data, size})) return 0;
  std::vector<test::Member> members = {{"a/data.pkl", {data, size}}, {"a/version", "3\n"}};
  for (const char key : std::string_view("01234567")) {
    members.push_back({std::string("a/data/") + key, std::string(kStorageBytes, '\0')});
  }
  test::exercise(test::write_zip(members));
  return 0;
}
