// Turns a path or a source into a manifest, recognising the format by content.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "formats/manifest.h"

namespace tensorlift {

// Opens the file of a relative name, with forward slashes, beside a shard index. Null if absent.
using OpenSibling = std::function<std::shared_ptr<Source>(const std::string& name)>;

// The one checkpoint among a folder's files. Where the Hugging Face names offer a choice, it is
// theirs.
std::string choose_checkpoint(const std::vector<std::string>& names);

// The source may be a shard index.
std::shared_ptr<const Manifest> open_manifest(const std::shared_ptr<Source>& source,
                                              const OpenSibling& open_sibling,
                                              const OpenOptions& options);

std::shared_ptr<const Manifest> open_manifest(const std::filesystem::path& path,
                                              const OpenOptions& options);

std::shared_ptr<const Manifest> open_manifest(const std::shared_ptr<Source>& source,
                                              const OpenOptions& options);

}  // namespace tensorlift
