// Paths as text, and what they lead to. One source file serves each system. std::filesystem's own
// conversions and queries will not do: on Windows they use the ANSI code page, and stop at 260
// characters.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace tensorlift {

// UTF-8 on Windows; elsewhere the path's own bytes.
std::string path_text(const std::filesystem::path& path);
std::filesystem::path path_from_text(std::string_view text);

enum class PathKind : std::uint8_t { file, folder, other };

// `other` also where the path is absent or cannot be examined.
PathKind kind_of(const std::filesystem::path& path);

// The names in `folder`, as text, in no order.
std::vector<std::string> list_folder(const std::filesystem::path& folder);

// Makes one folder, in one that exists. Does nothing if it is there.
void make_folder(const std::filesystem::path& folder);

// Neither opens the pipe nor connects to it, which would use up its writer. False where the path is
// absent.
bool is_pipe(const std::filesystem::path& path);

// Where data goes that must not sit in RAM: TMPDIR, unless that is unset or empty; then /var/tmp,
// or on Windows the user's temporary folder.
std::filesystem::path temporary_folder();

}  // namespace tensorlift
