// The table of readers. A format is a folder here, and a row in readers.cpp.
#pragma once

#include "formats/context.h"

namespace tensorlift {

// Recognises the source's format by its content, and adds what it holds to the manifest, which
// keeps the source. Every error names a file.
void read_checkpoint(const ReadContext& context);

}  // namespace tensorlift
