// Turns a path or a source into a manifest, recognising the format by content.
#pragma once

#include <filesystem>
#include <memory>

#include "formats/context.h"

namespace tensorlift {

// For a source with files beside it, which a shard index needs. `is_of_folder` if it is what
// `choose_checkpoint` chose.
std::shared_ptr<const Manifest> open_manifest(const std::shared_ptr<Source>& source,
                                              const OpenSibling& open_sibling,
                                              const OpenOptions& options,
                                              bool is_of_folder = false);

std::shared_ptr<const Manifest> open_manifest(const std::filesystem::path& path,
                                              const OpenOptions& options);

std::shared_ptr<const Manifest> open_manifest(const std::shared_ptr<Source>& source,
                                              const OpenOptions& options);

}  // namespace tensorlift
