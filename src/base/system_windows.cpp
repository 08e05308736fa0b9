#include "base/system_windows.h"

#include <psapi.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>

#include "base/fail.h"
#include "base/system.h"
#include "base/text.h"

namespace tensorlift {
namespace {

int nearest_errno(DWORD code) {
  switch (code) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND:
    case ERROR_INVALID_DRIVE:
    case ERROR_BAD_PATHNAME:
    case ERROR_BAD_NETPATH:
    case ERROR_BAD_NET_NAME: return ENOENT;
    case ERROR_ACCESS_DENIED:
    case ERROR_NETWORK_ACCESS_DENIED:
    case ERROR_SHARING_VIOLATION:
    case ERROR_LOCK_VIOLATION:
    case ERROR_USER_MAPPED_FILE:
    case ERROR_DELETE_PENDING: return EACCES;
    case ERROR_DISK_FULL:
    case ERROR_HANDLE_DISK_FULL: return ENOSPC;
    case ERROR_NOT_ENOUGH_MEMORY:
    case ERROR_OUTOFMEMORY:
    case ERROR_COMMITMENT_LIMIT:
    case ERROR_NO_SYSTEM_RESOURCES: return ENOMEM;
    case ERROR_FILE_EXISTS:
    case ERROR_ALREADY_EXISTS: return EEXIST;
    case ERROR_INVALID_NAME:
    case ERROR_INVALID_PARAMETER: return EINVAL;
    case ERROR_BROKEN_PIPE:
    case ERROR_NO_DATA: return EPIPE;
    case ERROR_BUSY:
    case ERROR_PIPE_BUSY: return EBUSY;
    case ERROR_INVALID_HANDLE: return EBADF;
    case ERROR_DIRECTORY: return ENOTDIR;
    case ERROR_FILENAME_EXCED_RANGE: return ENAMETOOLONG;
    case ERROR_CANT_RESOLVE_FILENAME: return ELOOP;
    case ERROR_TOO_MANY_OPEN_FILES: return EMFILE;
    case ERROR_FILE_TOO_LARGE: return EFBIG;
    case ERROR_WRITE_PROTECT: return EROFS;
    default: return EIO;
  }
}

PROCESS_MEMORY_COUNTERS memory_counters() {
  PROCESS_MEMORY_COUNTERS counters{};
  GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters);
  return counters;
}

}  // namespace

std::string windows_message(DWORD code) {
  std::array<wchar_t, 1024> buffer{};
  const DWORD length = FormatMessageW(
      FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK,
      nullptr, code, 0, buffer.data(), static_cast<DWORD>(buffer.size()), nullptr);
  const std::string whole = to_utf8({buffer.data(), length});
  std::string_view text = trim(whole);
  if (text.ends_with('.')) text.remove_suffix(1);
  // The text is in the user's language; the number can be searched for.
  return fmt::format("{} (Windows error {})", text.empty() ? "Unknown error" : text, code);
}

void fail_windows(DWORD code, std::string_view action) {
  throw Error(ErrorKind::io, fmt::format("{}: {}", action, windows_message(code)),
              nearest_errno(code));
}

unsigned usable_cpus() {
  DWORD_PTR process = 0;
  DWORD_PTR system = 0;
  // A mask covers one group of up to 64 CPUs, so it counts only where it has been narrowed.
  if (GetProcessAffinityMask(GetCurrentProcess(), &process, &system) != 0 && process != system) {
    return static_cast<unsigned>(std::max(1, std::popcount(process)));
  }
  return std::max<unsigned>(1, GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
}

// A thread gets its CPUs from the process, and there are no signals to block and no forks.
ThreadSettings thread_settings() {
  return {};
}

void adopt_thread_settings(const ThreadSettings& /*settings*/) {}

void block_signals() {}

unsigned fork_depth() {
  return 0;
}

void withhold_from_forks(std::span<std::byte> /*bytes*/) {}

std::uint64_t physical_memory_bytes() {
  return memory_status().ullTotalPhys;
}

MEMORYSTATUSEX memory_status() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  GlobalMemoryStatusEx(&status);
  return status;
}

std::uint64_t peak_resident_bytes() {
  return memory_counters().PeakWorkingSetSize;
}

std::uint64_t anonymous_resident_bytes() {
  // Windows counts what is private and what is resident, but not what is both. Each is a bound.
  const PROCESS_MEMORY_COUNTERS counters = memory_counters();
  return std::min(counters.PagefileUsage, counters.WorkingSetSize);
}

bool stderr_is_terminal() {
  HANDLE console = GetStdHandle(STD_ERROR_HANDLE);
  DWORD mode = 0;
  // A console acts as a terminal, and obeys escape sequences, only once it is asked to.
  return GetConsoleMode(console, &mode) != 0 &&
         SetConsoleMode(console, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING) != 0;
}

// Large pages need a privilege, and cannot be put under memory that is already allocated.
void prefer_huge_pages(std::span<std::byte> /*bytes*/) {}

Pages::Pages(std::size_t size_bytes) {
  void* data = VirtualAlloc(nullptr, size_bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (data == nullptr) {
    fail(ErrorKind::out_of_memory, "the host is out of memory: cannot allocate {} bytes",
         size_bytes);
  }
  bytes_ = {static_cast<std::byte*>(data), size_bytes};
}

Pages::~Pages() {
  VirtualFree(bytes_.data(), 0, MEM_RELEASE);
}

// Its heap does not say where it will grow.
HeapRoom::HeapRoom(std::size_t /*size_bytes*/) {}

void fault_in(std::span<std::byte> /*bytes*/) {}

// The program's folder and System32 are searched. The working folder, which may have come with a
// downloaded model, is not.
SharedLibrary::SharedLibrary(std::string name)
    : name_(std::move(name)),
      handle_(LoadLibraryExW(to_wide(name_).c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS)) {
  if (handle_ == nullptr) {
    fail(ErrorKind::unavailable, "{}: {}", name_, windows_message(GetLastError()));
  }
}

void* SharedLibrary::find(const char* name) const {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(handle_), name));
}

void* SharedLibrary::symbol(const char* name) const {
  void* found = find(name);
  if (found == nullptr) fail(ErrorKind::unavailable, "{} is too old: it lacks {}", name_, name);
  return found;
}

const char* cuda_driver_name() {
  return "nvcuda.dll";
}

const char* isal_library_name() {
  return nullptr;
}

}  // namespace tensorlift
