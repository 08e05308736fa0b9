// Rewrites a checkpoint as safetensors, or in torch's zip format.
#pragma once

#include <filesystem>

#include "manifest/manifest.h"

namespace tensorlift {

Converted convert_manifest(const Manifest& manifest, const std::filesystem::path& path,
                           const ConvertOptions& options);

}  // namespace tensorlift
