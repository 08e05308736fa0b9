// Says what a zip archive is when it is not a checkpoint. Each function throws.
#pragma once

#include "formats/zip/archive.h"

namespace tensorlift {

// For a file that starts as a zip archive, and has no directory.
[[noreturn]] void diagnose_cut_zip(const Source& source);

// For a whole zip archive that torch did not write.
[[noreturn]] void diagnose_foreign_zip(const ZipArchive& archive);

}  // namespace tensorlift
