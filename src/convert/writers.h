// Writes one file of a conversion. Each function returns the names of the tensors that overflowed.
#pragma once

#include <filesystem>
#include <span>

#include "convert/choice.h"
#include "sink/output_file.h"

namespace tensorlift {

// `path` is what the file will be called.
std::vector<std::string> write_as_safetensors(const Manifest& manifest,
                                              std::span<const Output> shard, const OutputFile& file,
                                              const std::filesystem::path& path,
                                              const ConvertOptions& options);

// With the selection that the root needs.
std::vector<std::string> write_as_torch(const Manifest& manifest, const PickleRoot& root,
                                        const Selection& selection, const OutputFile& file,
                                        const ConvertOptions& options);

}  // namespace tensorlift
