// Opening, reading and writing files by handle. A synchronous handle takes one request at a time,
// whatever the threads, so the library's own handles are all overlapped.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "platform/windows/win32.h"
#include "tensorlift/source.h"

namespace tensorlift {

// The same file, even if it was renamed, with a position of its own. Invalid if that is refused.
Handle reopen(HANDLE file, DWORD access, DWORD sharing = kShareAll, DWORD flags = 0);

struct Transferred {
  std::size_t size_bytes;
  DWORD error;  // ERROR_SUCCESS, or why the transfer stopped.
};

// One request, waited for. Any number of threads may have one in flight on the same handle.
Transferred read_once(HANDLE file, std::uint64_t offset, std::span<std::byte> out);

void write_all(HANDLE file, std::uint64_t offset, std::span<const std::byte> bytes,
               std::string_view action);

// `file` is a regular file, open for overlapped reading.
std::shared_ptr<Source> open_handle(Handle file, std::uint64_t start, std::string name);

}  // namespace tensorlift
