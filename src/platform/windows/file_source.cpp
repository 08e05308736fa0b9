#include <cerrno>
#include <mutex>

#include "base/fail.h"
#include "platform/path.h"
#include "platform/windows/file.h"
#include "source/file_source.h"
#include "source/spool.h"
#include "tensorlift/options.h"

namespace tensorlift {
namespace {

BY_HANDLE_FILE_INFORMATION status_of(HANDLE file) {
  BY_HANDLE_FILE_INFORMATION status{};
  check_windows(GetFileInformationByHandle(file, &status) != 0, "cannot examine the file");
  return status;
}

FileStamp stamp_of(const Handle& file) {
  const auto join = [](std::uint64_t high, DWORD low) { return (high << 32) | low; };
  const BY_HANDLE_FILE_INFORMATION status = status_of(file.get());
  return {join(status.nFileSizeHigh, status.nFileSizeLow),
          join(status.ftLastWriteTime.dwHighDateTime, status.ftLastWriteTime.dwLowDateTime)};
}

// Windows cannot say what it has cached, so the size of a file decides. One that takes much of the
// free memory is unlikely to be there still, and reading it in would push out what is.
std::uint64_t least_unbuffered_bytes() {
  constexpr const char* kVariable = "TENSORLIFT_UNBUFFERED_FROM";
  const std::wstring chosen = environment_variable(kVariable);
  if (chosen.empty()) return memory_status().ullAvailPhys / 4;
  try {
    return parse_size(to_utf8(chosen));
  } catch (const Error& error) {
    throw error.about(kVariable);
  }
}

class WindowsFile final : public FileSource {
 public:
  WindowsFile(Handle file, std::uint64_t start, std::string name)
      : FileSource(stamp_of(file), start, std::move(name)),
        file_(std::move(file)),
        is_large_(file_bytes() >= least_unbuffered_bytes()) {}

  std::shared_ptr<void> preserve() const override {
    auto guard = std::make_shared<Handle>(deny_writers());
    return guard->valid() && !has_changed_size() ? guard : nullptr;
  }

 private:
  FileStamp stamp() const override { return stamp_of(file_); }

  std::size_t read_some(std::uint64_t file_offset, std::span<std::byte> out) const override {
    const auto [count, error] = read_once(file_.get(), file_offset, out);
    if (error != ERROR_SUCCESS && error != ERROR_HANDLE_EOF) {
      fail_windows(error, fmt::format("cannot read byte {}", file_offset));
    }
    return count;
  }

  std::size_t read_some_direct(std::uint64_t file_offset, std::span<std::byte> out) const override {
    std::call_once(direct_opened_, [this] {
      direct_ = reopen(file_.get(), GENERIC_READ, kShareAll, FILE_FLAG_NO_BUFFERING);
    });
    if (!direct_.valid()) return 0;
    const auto [count, error] = read_once(direct_.get(), file_offset, out);
    return error == ERROR_SUCCESS ? count : 0;
  }

  bool prefers_direct(std::uint64_t /*file_offset*/, std::uint64_t /*size_bytes*/) const override {
    return is_large_;
  }

  std::shared_ptr<std::byte> map_range(std::uint64_t file_offset, std::uint64_t size_bytes,
                                       bool is_writable) const override {
    // Windows will not truncate a mapped file, but a write would show in pages not yet copied.
    auto guard = std::make_shared<Handle>(deny_writers());
    const Handle section(CreateFileMappingW(
        file_.get(), nullptr, is_writable ? PAGE_WRITECOPY : PAGE_READONLY, 0, 0, nullptr));
    if (!section.valid()) return nullptr;
    SYSTEM_INFO system{};
    GetSystemInfo(&system);
    const std::uint64_t lead = file_offset % system.dwAllocationGranularity;
    const std::uint64_t begin = file_offset - lead;
    void* view = MapViewOfFile(section.get(), is_writable ? FILE_MAP_COPY : FILE_MAP_READ,
                               static_cast<DWORD>(begin >> 32), static_cast<DWORD>(begin),
                               lead + size_bytes);
    if (view == nullptr) return nullptr;
    return {static_cast<std::byte*>(view) + lead,
            [guard, view](std::byte* /*data*/) { UnmapViewOfFile(view); }};
  }

  // While the result is open the file can be renamed, replaced or deleted, but not opened for
  // writing. Invalid if it is open for writing already.
  Handle deny_writers() const {
    return reopen(file_.get(), GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE);
  }

  Handle file_;
  bool is_large_;
  mutable std::once_flag direct_opened_;
  mutable Handle direct_;
};

std::size_t read_pipe(HANDLE pipe, std::span<std::byte> out) {
  for (;;) {
    const auto [count, error] = read_once(pipe, 0, out);
    if (error == ERROR_BROKEN_PIPE || error == ERROR_PIPE_NOT_CONNECTED ||
        error == ERROR_HANDLE_EOF) {
      return 0;
    }
    if (error != ERROR_SUCCESS) fail_windows(error, "cannot read the pipe");
    if (count != 0) return count;  // An empty write arrives as an empty read, and is not the end.
  }
}

std::shared_ptr<Source> spool_pipe(HANDLE pipe, std::uint64_t start, std::string name) {
  return spool([&](std::span<std::byte> out) { return read_pipe(pipe, out); }, std::move(name),
               start);
}

// False for a regular file. Throws for anything else.
bool is_pipe_handle(HANDLE file) {
  const DWORD type = GetFileType(file);
  check_windows(type != FILE_TYPE_UNKNOWN || GetLastError() == NO_ERROR, "cannot open the file");
  if (type == FILE_TYPE_PIPE) return true;
  if (type != FILE_TYPE_DISK)
    fail(ErrorKind::unsupported, "this is a device, not a file or a pipe");
  if ((status_of(file).dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0) {
    fail_system(EISDIR, "cannot open the file");
  }
  return false;
}

}  // namespace

std::shared_ptr<Source> open_handle(Handle file, std::uint64_t start, std::string name) {
  return std::make_shared<WindowsFile>(std::move(file), start, std::move(name));
}

std::shared_ptr<Source> open_file(const std::filesystem::path& path) {
  const std::string name = path_text(path);
  return naming_file(name, [&] {
    const std::wstring extended = extended_path(path);
    // Backup semantics let a folder open, so that the error can say what it is.
    Handle file(CreateFileW(extended.c_str(), GENERIC_READ, kShareAll, nullptr, OPEN_EXISTING,
                            FILE_FLAG_OVERLAPPED | FILE_FLAG_BACKUP_SEMANTICS, nullptr));
    check_windows(file.valid(), "cannot open the file");
    if (is_pipe_handle(file.get())) return spool_pipe(file.get(), 0, name);
    return open_handle(std::move(file), 0, name);
  });
}

// A process may have millions of handles.
std::shared_ptr<Source> open_shard(const std::filesystem::path& path) {
  return open_file(path);
}

// Windows refuses to empty a mapped file.
std::vector<std::span<std::byte>> own_mappings_of(const std::filesystem::path& /*path*/) {
  return {};
}

std::shared_ptr<Source> open_descriptor(int descriptor, std::uint64_t start, std::string name) {
  const std::string label = name;
  return naming_file(label, [&] {
    HANDLE theirs = LongToHandle(descriptor);
    if (is_pipe_handle(theirs)) return spool_pipe(theirs, start, std::move(name));
    // Not duplicated: a duplicate shares the caller's position, which every read would move.
    Handle file = reopen(theirs, GENERIC_READ);
    check_windows(file.valid(), "cannot open the file");
    return open_handle(std::move(file), start, std::move(name));
  });
}

}  // namespace tensorlift
