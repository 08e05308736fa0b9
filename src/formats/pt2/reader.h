// The weights in an archive of torch.export.
#pragma once

#include "formats/context.h"
#include "formats/zip/archive.h"

namespace tensorlift {

bool is_pt2(const ZipArchive& archive);
void read_pt2(const ReadContext& context, const ZipArchive& archive);

}  // namespace tensorlift
