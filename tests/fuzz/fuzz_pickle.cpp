// Fuzzes the pickle reader, and the search for tensors in the graph that it gives.
#include "fuzz/exercise.h"
#include "pickle/reader.h"
#include "tensorlift/error.h"

using namespace tensorlift;

namespace {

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
  if (parses({data, size})) test::exercise(test::archive_around({data, size}));
  return 0;
}
