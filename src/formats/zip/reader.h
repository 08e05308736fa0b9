// torch's zip format, and TorchScript archives, which share it.
#pragma once

#include <string_view>

#include "formats/context.h"

namespace tensorlift {

bool looks_like_zip(std::string_view head);
void read_zip(const ReadContext& context);

// Reads what can only be a plain archive. The manifest does not keep the source.
void read_torch_save(Manifest& manifest, const Source& source, const OpenOptions& options);

}  // namespace tensorlift
