// The fixture of the tests of real files, which each system adds to.
#pragma once

#include "support/checks.h"

namespace tensorlift::test {

class File : public testing::Test {
 protected:
  TempFolder folder;
  Arrays arrays = arrays_of({40, 300 * kKiB, 80});
  std::string bytes = write_checkpoint(arrays);
  std::string path = folder.write(kFileName, bytes);
};

// For direct reads. The last one ends the file inside a block.
inline Arrays cold_arrays() {
  return arrays_of({12, (6 * kMiB) + 4, 40, (2 * kMiB) + 20});
}

}  // namespace tensorlift::test
