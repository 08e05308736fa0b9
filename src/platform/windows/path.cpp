#include <memory>

#include "base/text.h"
#include "platform/path.h"
#include "platform/windows/win32.h"

namespace tensorlift {
namespace {

namespace fs = std::filesystem;

constexpr std::wstring_view kExtendedPrefix = LR"(\\?\)";
constexpr std::wstring_view kDevicePrefix = LR"(\\.\)";

// \\.\pipe\NAME, or \\?\UNC\HOST\pipe\NAME.
bool names_a_pipe(std::wstring_view extended) {
  const std::string lower = lowercase(to_utf8(extended.substr(kExtendedPrefix.size())));
  std::string_view rest = lower;
  std::string_view volume = take_until(rest, '\\');
  if (volume == "unc") {
    take_until(rest, '\\');
    volume = take_until(rest, '\\');
  }
  return volume == "pipe";
}

}  // namespace

std::wstring extended_path(const fs::path& path) {
  if (path.native().starts_with(kExtendedPrefix)) return path.native();
  // The prefix turns off the handling of slashes and dots, so that comes first.
  std::wstring full = wide_result(
      [&](wchar_t* out, DWORD size) { return GetFullPathNameW(path.c_str(), size, out, nullptr); });
  if (full.empty() || full.starts_with(kExtendedPrefix) || full.starts_with(kDevicePrefix)) {
    return full;
  }
  if (full.starts_with(LR"(\\)")) full.replace(0, 1, L"UNC");
  return full.insert(0, kExtendedPrefix);
}

std::string path_text(const fs::path& path) {
  return to_utf8(path.native());
}

fs::path path_from_text(std::string_view text) {
  return to_wide(text);
}

PathKind kind_of(const fs::path& path) {
  const std::wstring name = extended_path(path);
  // Asking about a pipe would connect to it, and use up its writer.
  if (name.empty() || names_a_pipe(name)) return PathKind::other;
  // Opened, since the attributes of a name are those of a link, not of what it leads to.
  const Handle file(CreateFileW(name.c_str(), FILE_READ_ATTRIBUTES, kShareAll, nullptr,
                                OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, nullptr));
  BY_HANDLE_FILE_INFORMATION status{};
  if (!file.valid() || GetFileType(file.get()) != FILE_TYPE_DISK ||
      GetFileInformationByHandle(file.get(), &status) == 0) {
    return PathKind::other;
  }
  return (status.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0 ? PathKind::folder
                                                                   : PathKind::file;
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::wstring pattern = extended_path(folder);
  pattern += pattern.ends_with(L'\\') ? L"*" : L"\\*";
  std::vector<std::string> names;
  WIN32_FIND_DATAW entry{};
  HANDLE search = FindFirstFileW(pattern.c_str(), &entry);
  // The root of an empty drive lacks even "." and "..".
  if (search == INVALID_HANDLE_VALUE && GetLastError() == ERROR_FILE_NOT_FOUND) return names;
  check_windows(search != INVALID_HANDLE_VALUE, "cannot list the folder");
  const std::unique_ptr<void, decltype(&FindClose)> closer(search, &FindClose);
  do {
    const std::wstring_view name = entry.cFileName;
    if (name != L"." && name != L"..") names.push_back(to_utf8(name));
  } while (FindNextFileW(search, &entry) != 0);
  check_windows(GetLastError() == ERROR_NO_MORE_FILES, "cannot list the folder");
  return names;
}

void make_folder(const fs::path& folder) {
  if (kind_of(folder) == PathKind::folder) return;
  check_windows(CreateDirectoryW(extended_path(folder).c_str(), nullptr) != 0,
                "cannot make the folder");
}

bool is_pipe(const fs::path& path) {
  const std::wstring name = extended_path(path);
  if (name.empty() || !names_a_pipe(name)) return false;
  // Waiting does not connect. It ends at once if there is no such pipe, and times out on a busy
  // one.
  SetLastError(ERROR_SUCCESS);
  return WaitNamedPipeW(path.c_str(), 1) != 0 || GetLastError() != ERROR_FILE_NOT_FOUND;
}

fs::path temporary_folder() {
  if (std::wstring chosen = environment_variable("TMPDIR"); !chosen.empty()) return chosen;
  const fs::path users =
      wide_result([](wchar_t* out, DWORD size) { return GetTempPathW(size, out); });
  return users.parent_path();  // The same folder, without its last backslash.
}

}  // namespace tensorlift
