#include <cerrno>
#include <cstring>
#include <mutex>
#include <vector>

#include "base/fail.h"
#include "platform/path.h"
#include "platform/windows/file.h"
#include "sink/output_file.h"
#include "source/file_source.h"

namespace tensorlift {
namespace {

namespace fs = std::filesystem;

class HandleFile : public OutputFile {
 public:
  HandleFile(Handle opened, std::string label) : file(std::move(opened)), name(std::move(label)) {}

  void write_at(std::uint64_t offset, std::span<const std::byte> bytes) const override {
    naming_file(name, [&] { write_all(file.get(), offset, bytes, "cannot write the file"); });
  }

  std::shared_ptr<Source> read_back() const override {
    return naming_file(name, [this] {
      // Duplicated, since a file that is marked for deletion cannot be opened again.
      HANDLE copy = nullptr;
      check_windows(DuplicateHandle(GetCurrentProcess(), file.get(), GetCurrentProcess(), &copy, 0,
                                    FALSE, DUPLICATE_SAME_ACCESS) != 0,
                    "cannot open the file");
      return open_handle(Handle(copy), 0, name);
    });
  }

  void commit() override {}

 protected:
  Handle file;
  std::string name;
};

Handle open_existing(const std::wstring& path, DWORD access) {
  return Handle(CreateFileW(path.c_str(), access, kShareAll, nullptr, OPEN_EXISTING,
                            FILE_FLAG_BACKUP_SEMANTICS, nullptr));
}

// A marked file goes when its last handle closes, even if the process is killed.
bool mark_for_deletion(const Handle& file, bool marked) {
  FILE_DISPOSITION_INFO info{static_cast<BOOLEAN>(marked)};
  return SetFileInformationByHandle(file.get(), FileDispositionInfo, &info, sizeof info) != 0;
}

// FILE_RENAME_FLAG_REPLACE_IF_EXISTS, and the same with FILE_RENAME_FLAG_POSIX_SEMANTICS, which
// replaces even an open file.
enum class Existing : std::uint8_t { keep = 0, replace = 1, replace_if_open = 3 };

bool rename_to(const Handle& file, const std::wstring& path, Existing existing) {
  const std::size_t name_bytes = path.size() * sizeof(wchar_t);
  std::vector<std::byte> buffer(sizeof(FILE_RENAME_INFO) + name_bytes);
  auto* info = reinterpret_cast<FILE_RENAME_INFO*>(buffer.data());
  info->ReplaceIfExists = static_cast<BOOLEAN>(existing);  // The low byte of the newer `Flags`.
  info->FileNameLength = static_cast<DWORD>(name_bytes);
  std::memcpy(&buffer[offsetof(FILE_RENAME_INFO, FileName)], path.data(), name_bytes);
  // FileRenameInfoEx, which older headers lack.
  constexpr int kRenameWithFlags = 22;
  const auto kind = existing == Existing::replace_if_open
                        ? static_cast<FILE_INFO_BY_HANDLE_CLASS>(kRenameWithFlags)
                        : FileRenameInfo;
  return SetFileInformationByHandle(file.get(), kind, info, static_cast<DWORD>(buffer.size())) != 0;
}

// The file's access control list, as a security descriptor. Empty where it has none to show.
std::vector<std::byte> permissions_of(const std::wstring& path) {
  DWORD size = 0;
  GetFileSecurityW(path.c_str(), DACL_SECURITY_INFORMATION, nullptr, 0, &size);
  std::vector<std::byte> descriptor(size);
  if (GetFileSecurityW(path.c_str(), DACL_SECURITY_INFORMATION, descriptor.data(), size, &size) ==
      0) {
    descriptor.clear();
  }
  return descriptor;
}

std::wstring final_path(const Handle& file) {
  return wide_result([&](wchar_t* out, DWORD size) {
    return GetFinalPathNameByHandleW(file.get(), out, size, 0);
  });
}

// Only creating the file that a dangling link names tells where that is.
std::wstring follow_dangling_link(const std::wstring& path) {
  const DWORD attributes = GetFileAttributesW(path.c_str());
  if (attributes == INVALID_FILE_ATTRIBUTES || (attributes & FILE_ATTRIBUTE_REPARSE_POINT) == 0)
    return path;
  const Handle probe(CreateFileW(path.c_str(), DELETE | FILE_READ_ATTRIBUTES, kShareAll, nullptr,
                                 OPEN_ALWAYS, 0, nullptr));
  const bool is_new = GetLastError() != ERROR_ALREADY_EXISTS;
  check_windows(probe.valid(), "cannot create the file");
  std::wstring real = final_path(probe);
  check_windows((!is_new || mark_for_deletion(probe, true)) && !real.empty(),
                "cannot create the file");
  return real;
}

std::mutex& interrupts_mutex() {
  static std::mutex mutex;
  return mutex;
}

// Windows calls this on a thread of its own, and then the handler that ends the process.
BOOL WINAPI wait_for_deferral(DWORD /*event*/) {
  const std::lock_guard lock(interrupts_mutex());
  return FALSE;
}

class Replacement final : public HandleFile {
 public:
  Replacement(const fs::path& path, const fs::path& like)
      : HandleFile(Handle(), path_text(path)), target_(extended_path(path)) {
    naming_file(name, [&] { create(like); });
  }

  ~Replacement() override {
    if (is_set_aside_ && !is_kept_) mark_for_deletion(file, true);
  }

  void flush() override {
    naming_file(name, [this] {
      check_windows(FlushFileBuffers(file.get()) != 0, "cannot write the file");
    });
  }

  void set_aside() override {
    if (is_set_aside_) return;
    flush();
    naming_file(name,
                [this] { check_windows(mark_for_deletion(file, false), "cannot name the file"); });
    is_set_aside_ = true;
  }

  std::string hidden_name() const override { return hidden_name_; }

  void keep() override { is_kept_ = true; }

  void commit() override {
    set_aside();
    naming_file(name, [this] {
      if (const DWORD error = take_name(); error != ERROR_SUCCESS) {
        fail_windows(error, "cannot replace the file");
      }
      is_set_aside_ = false;
      check_windows(FlushFileBuffers(file.get()) != 0, "cannot write the folder");
      file = Handle();  // Most readers will not share a file with a writer.
    });
  }

 private:
  void create(const fs::path& like) {
    std::vector<std::byte> permissions;
    if (const Handle old = open_existing(target_, FILE_READ_ATTRIBUTES); old.valid()) {
      check_replaceable(old);
      std::wstring real = final_path(old);
      if (!real.empty()) target_ = std::move(real);  // Through any link.
      permissions = permissions_of(target_);
    } else if (const DWORD error = GetLastError(); error != ERROR_FILE_NOT_FOUND) {
      fail_windows(error, "cannot create the file");
    } else {
      target_ = follow_dangling_link(target_);
      if (!like.empty()) permissions = permissions_of(extended_path(like));
    }
    SECURITY_ATTRIBUTES security{sizeof security,
                                 permissions.empty() ? nullptr : permissions.data(), FALSE};
    const std::wstring temporary = unused_sibling();
    hidden_name_ = path_text(fs::path(temporary).filename());
    file = Handle(CreateFileW(temporary.c_str(), GENERIC_READ | GENERIC_WRITE | DELETE, kShareAll,
                              &security, CREATE_NEW, FILE_FLAG_OVERLAPPED, nullptr));
    check_windows(file.valid() && mark_for_deletion(file, true), "cannot create the file");
  }

  void check_replaceable(const Handle& old) const {
    if (GetFileType(old.get()) != FILE_TYPE_DISK) {
      fail(ErrorKind::unsupported, "this is not a regular file");
    }
    const DWORD attributes = GetFileAttributesW(target_.c_str());
    if ((attributes & FILE_ATTRIBUTE_DIRECTORY) != 0) fail_system(EISDIR, "cannot create the file");
    // A sharing violation only says that somebody is reading it, and they keep the old bytes.
    if ((attributes & FILE_ATTRIBUTE_READONLY) != 0 ||
        (!open_existing(target_, FILE_WRITE_DATA).valid() &&
         GetLastError() == ERROR_ACCESS_DENIED)) {
      fail_windows(ERROR_ACCESS_DENIED, "cannot replace the file");
    }
  }

  std::wstring unused_sibling() const {
    return target_.substr(0, target_.rfind(L'\\') + 1) + to_wide(temporary_name());
  }

  DWORD take_name() const {
    if (rename_to(file, target_, Existing::replace_if_open) ||
        rename_to(file, target_, Existing::replace)) {
      return ERROR_SUCCESS;
    }
    // FAT and many shares cannot replace an open file, such as the one being converted, but they
    // can move it aside.
    const DWORD refusal = GetLastError();
    if (kind_of(target_) != PathKind::file) return refusal;
    const Handle old = open_existing(target_, DELETE);
    if (!old.valid() || !rename_to(old, unused_sibling(), Existing::keep)) return GetLastError();
    if (!rename_to(file, target_, Existing::keep)) {
      const DWORD error = GetLastError();
      rename_to(old, target_, Existing::keep);
      return error;
    }
    // Unlike the mark, this is granted while the file is mapped.
    reopen(old.get(), DELETE, kShareAll, FILE_FLAG_DELETE_ON_CLOSE);
    return ERROR_SUCCESS;
  }

  std::wstring target_;
  std::string hidden_name_;
  bool is_set_aside_ = false;
  bool is_kept_ = false;
};

}  // namespace

std::unique_ptr<OutputFile> replace_file(const fs::path& path, const fs::path& like) {
  return std::make_unique<Replacement>(path, like);
}

std::unique_ptr<OutputFile> write_descriptor(int descriptor, std::string name) {
  Handle file = naming_file(name, [&] {
    HANDLE theirs = LongToHandle(descriptor);
    // Reopening could grant more than the caller's handle has. An empty write asks what it has.
    DWORD count = 0;
    check_windows(WriteFile(theirs, "", 0, &count, nullptr) != 0, "cannot write the file");
    Handle ours = reopen(theirs, GENERIC_READ | GENERIC_WRITE);
    check_windows(ours.valid(), "cannot open the file");
    return ours;
  });
  return std::make_unique<HandleFile>(std::move(file), std::move(name));
}

void remove_file(const fs::path& path) {
  naming_file(path_text(path), [&] {
    // Unlike DeleteFileW, this is granted while the file is mapped.
    const Handle file(
        CreateFileW(extended_path(path).c_str(), DELETE, kShareAll, nullptr, OPEN_EXISTING,
                    FILE_FLAG_OPEN_REPARSE_POINT | FILE_FLAG_DELETE_ON_CLOSE, nullptr));
    check_windows(file.valid() || GetLastError() == ERROR_FILE_NOT_FOUND, "cannot remove the file");
  });
}

std::optional<FileId> identify_file(const fs::path& path) {
  if (kind_of(path) != PathKind::file) return std::nullopt;
  const Handle file = open_existing(extended_path(path), FILE_READ_ATTRIBUTES);
  BY_HANDLE_FILE_INFORMATION status{};
  if (!file.valid() || GetFileInformationByHandle(file.get(), &status) == 0) return std::nullopt;
  return FileId(status.dwVolumeSerialNumber,
                std::uint64_t{status.nFileIndexHigh} << 32 | status.nFileIndexLow);
}

// One mutex serves all folders.
std::shared_ptr<void> lock_folder(const fs::path& /*folder*/) {
  const auto held = std::make_shared<Handle>(CreateMutexW(nullptr, FALSE, L"tensorlift-commit"));
  WaitForSingleObject(held->get(), kMostLockMilliseconds);
  return {nullptr, [held](void*) { ReleaseMutex(held->get()); }};
}

std::shared_ptr<void> defer_interrupts() {
  SetConsoleCtrlHandler(wait_for_deferral, TRUE);
  interrupts_mutex().lock();
  return {nullptr, [](void*) {
            interrupts_mutex().unlock();
            SetConsoleCtrlHandler(wait_for_deferral, FALSE);
          }};
}

}  // namespace tensorlift
