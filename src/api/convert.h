// Rewrites a checkpoint's tensors as safetensors.
#pragma once

#include <filesystem>

#include "manifest/manifest.h"

namespace tensorlift {

Converted convert_to_safetensors(const Manifest& manifest, const std::filesystem::path& path,
                                 const ConvertOptions& options);

}  // namespace tensorlift
