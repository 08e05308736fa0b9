// Finds the one checkpoint that a folder stands for.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace tensorlift {

// The file to open among a folder's `names`. Where transformers or diffusers would load one, it is
// theirs. `variant` is empty, or such as "fp16".
std::string choose_checkpoint(const std::vector<std::string>& names, std::string_view variant);

// The same for a folder on disk, whose config.json may also name the file.
std::filesystem::path find_checkpoint(const std::filesystem::path& folder,
                                      std::string_view variant);

// What "transformers_weights" in the folder's config.json says, or nothing.
std::string configured_name(const std::filesystem::path& folder);

// Whether transformers or diffusers look for a file of this name.
bool is_standard_name(std::string_view name);

}  // namespace tensorlift
