#include "platform/path.h"

#include <unistd.h>

#include "base/fail.h"
#include "platform/process.h"

namespace tensorlift {

namespace fs = std::filesystem;

std::string path_text(const fs::path& path) {
  return path.native();
}

fs::path path_from_text(std::string_view text) {
  return text;
}

PathKind kind_of(const fs::path& path) {
  std::error_code unreadable;
  const fs::file_status status = fs::status(path, unreadable);
  if (fs::is_directory(status)) return PathKind::folder;
  return fs::is_regular_file(status) ? PathKind::file : PathKind::other;
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code failure;
  for (fs::directory_iterator entry(folder, failure); !failure && entry != fs::directory_iterator();
       entry.increment(failure)) {
    names.push_back(entry->path().filename());
  }
  if (failure) fail_system(failure.value(), "cannot list the folder");
  return names;
}

void make_folder(const fs::path& folder) {
  std::error_code failure;
  fs::create_directory(folder, failure);
  if (failure) fail_system(failure.value(), "cannot make the folder");
}

bool is_pipe(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_fifo(path, unreadable);
}

fs::path temporary_folder() {
  const bool is_privileged = getuid() != geteuid() || getgid() != getegid();
  const std::string chosen = is_privileged ? "" : environment_text("TMPDIR");
  return chosen.empty() ? "/var/tmp" : chosen;  // /tmp is often in RAM.
}

}  // namespace tensorlift
