// One reader per format. Each adds a source's contents to a manifest, and sets the manifest's
// `format`, `root`, `pickle` and `end_offset` to describe that source.
#pragma once

#include <string_view>

#include "formats/open.h"

namespace tensorlift {

// How much of a file the `looks_like` functions want.
inline constexpr std::size_t kHeadBytes = 512;

void read_zip(Manifest& manifest, const Source& source, const OpenOptions& options);

bool looks_like_legacy(std::string_view head);
void read_legacy(Manifest& manifest, const Source& source);

bool looks_like_tar(std::string_view head);
void read_tar(Manifest& manifest, const Source& source);

bool looks_like_safetensors(std::string_view head);
void read_safetensors(Manifest& manifest, const Source& source);

bool looks_like_json(std::string_view head);
void read_sharded(Manifest& manifest, const Source& index, const OpenSibling& open_sibling,
                  const OpenOptions& options);

// Recognises any format but a shard index, and reads it. The manifest keeps the source.
void read_single(Manifest& manifest, const std::shared_ptr<Source>& source,
                 const OpenOptions& options);

}  // namespace tensorlift
