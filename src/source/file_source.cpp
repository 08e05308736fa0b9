#include "source/file_source.h"

#include <algorithm>
#include <random>

#include "base/fail.h"

namespace tensorlift {
namespace {

// Below this, a direct read gains less than the system's read-ahead gives. It is what a slot
// of the smallest budget reads at once.
constexpr std::uint64_t kMinDirectBytes = std::uint64_t{56} << 10;

bool is_aligned(std::uint64_t offset, std::span<std::byte> out) {
  const auto address = reinterpret_cast<std::uintptr_t>(out.data());
  return (offset | out.size() | address) % kDirectAlignment == 0;
}

}  // namespace

FileSource::FileSource(FileStamp opened, std::uint64_t start, std::string name)
    : Source(std::move(name)),
      opened_(opened),
      start_(std::min(start, opened.size_bytes)),
      direct_refused_(start_ % kDirectAlignment != 0) {}

void FileSource::read_at(std::uint64_t offset, std::span<std::byte> out) const {
  try {
    for (std::size_t done = 0; done < out.size();) {
      const std::size_t count = read_some(start_ + offset + done, out.subspan(done));
      if (count == 0) corrupt("the file was truncated while open: byte {} is gone", offset + done);
      done += count;
    }
  } catch (const Error&) {
    const auto copy = preserved_copy();
    if (!copy) throw;
    std::copy_n(copy.get() + start_ + offset, out.size(), out.begin());
    return;
  }
  // Asked afterwards: a writer may have got in during the read.
  if (const auto copy = preserved_copy()) {
    std::copy_n(copy.get() + start_ + offset, out.size(), out.begin());
  }
}

bool FileSource::is_cold(std::uint64_t offset, std::uint64_t size_bytes) const {
  return size_bytes >= kMinDirectBytes && !direct_refused_ &&
         prefers_direct(start_ + offset, size_bytes);
}

bool FileSource::read_direct(std::uint64_t offset, std::span<std::byte> out) const {
  const std::uint64_t wanted = std::min<std::uint64_t>(out.size(), size() - offset);
  for (std::size_t done = 0; done < wanted;) {
    // File systems refuse at open or at read, with several codes, and a short read may leave the
    // rest misaligned. The buffered read that follows reports any real fault.
    const std::uint64_t at = start_ + offset + done;
    const std::span<std::byte> rest = out.subspan(done);
    const std::size_t count = is_aligned(at, rest) ? read_some_direct(at, rest) : 0;
    if (count == 0) {
      direct_refused_ = true;
      return false;
    }
    done += count;
  }
  return !preserved_copy();
}

void FileSource::check_unchanged() const {
  if (has_changed() && !is_preserved_since_open()) {
    corrupt("the file changed while open; wait for its writer to finish, then open it again");
  }
}

std::shared_ptr<std::byte> FileSource::map() const {
  return map_part(0, size(), true);
}

std::shared_ptr<std::byte> FileSource::map_part(std::uint64_t offset, std::uint64_t size_bytes,
                                                bool is_writable) const {
  std::shared_ptr<std::byte> part = map_range(start_ + offset, size_bytes, is_writable);
  check_unchanged();
  return preserved_copy() ? nullptr : part;
}

std::string temporary_name() {
  std::random_device random;
  return fmt::format(".tensorlift-{:08x}{:08x}.tmp", random(), random());
}

}  // namespace tensorlift
