#include "platform/windows/file.h"

#include <algorithm>

namespace tensorlift {
namespace {

// A request counts in 32 bits, and the system locks all its pages at once.
constexpr std::size_t kMaxRequestBytes = std::size_t{32} << 20;

template <class Start>
Transferred request(HANDLE file, std::uint64_t offset, std::size_t size_bytes, const Start& start) {
  // Without an event of its own, a request would wake when any other on the handle ends.
  const Handle event(CreateEventW(nullptr, TRUE, FALSE, nullptr));
  if (!event.valid()) return {0, GetLastError()};
  OVERLAPPED overlapped{};
  overlapped.Offset = static_cast<DWORD>(offset);
  overlapped.OffsetHigh = static_cast<DWORD>(offset >> 32);
  overlapped.hEvent = event.get();
  if (start(static_cast<DWORD>(std::min(size_bytes, kMaxRequestBytes)), &overlapped) == 0) {
    const DWORD error = GetLastError();
    if (error != ERROR_IO_PENDING && error != ERROR_MORE_DATA) return {0, error};
  }
  DWORD count = 0;
  const bool whole = GetOverlappedResult(file, &overlapped, &count, TRUE) != 0;
  // The rest of a pipe's long message comes with the next read.
  return {count, whole || GetLastError() == ERROR_MORE_DATA ? ERROR_SUCCESS : GetLastError()};
}

}  // namespace

Handle reopen(HANDLE file, DWORD access, DWORD sharing, DWORD flags) {
  return Handle(ReOpenFile(file, access, sharing, flags | FILE_FLAG_OVERLAPPED));
}

Transferred read_once(HANDLE file, std::uint64_t offset, std::span<std::byte> out) {
  return request(file, offset, out.size(), [&](DWORD size, OVERLAPPED* overlapped) {
    return ReadFile(file, out.data(), size, nullptr, overlapped);
  });
}

void write_all(HANDLE file, std::uint64_t offset, std::span<const std::byte> bytes,
               std::string_view action) {
  while (!bytes.empty()) {
    const auto [count, error] =
        request(file, offset, bytes.size(), [&](DWORD size, OVERLAPPED* overlapped) {
          return WriteFile(file, bytes.data(), size, nullptr, overlapped);
        });
    if (error != ERROR_SUCCESS) fail_windows(error, action);
    if (count == 0) fail_windows(ERROR_DISK_FULL, action);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

}  // namespace tensorlift
