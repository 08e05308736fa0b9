// Says what a file is when it is not a checkpoint. Each function throws.
#pragma once

#include <string_view>

#include "formats/zip_archive.h"
#include "tensorlift/source.h"

namespace tensorlift {

// For a file that no reader recognises. `head` is its first bytes.
[[noreturn]] void diagnose_unknown(const Source& source, std::string_view head);

// For a file that starts as a zip archive, and has no directory.
[[noreturn]] void diagnose_cut_zip(const Source& source);

// For a whole zip archive that torch did not write.
[[noreturn]] void diagnose_foreign_zip(const ZipArchive& archive);

// Whether `name` ends as checkpoints usually do.
bool has_checkpoint_suffix(std::string_view name);

}  // namespace tensorlift
