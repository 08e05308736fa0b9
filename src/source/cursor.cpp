#include "source/cursor.h"

#include <algorithm>

namespace tensorlift {

void truncated(std::string_view what, std::uint64_t needed_bytes, std::uint64_t present_bytes) {
  corrupt("truncated: {} needs {} bytes, but only {} are present; download or copy the file again",
          what, needed_bytes, present_bytes);
}

void require_range(const Source& source, std::uint64_t offset, std::uint64_t size_bytes,
                   std::string_view what) {
  const std::uint64_t end = checked_add(offset, size_bytes);
  if (end > source.size()) truncated(what, end, source.size());
}

std::string read_range(const Source& source, std::uint64_t offset, std::uint64_t size_bytes,
                       std::string_view what) {
  require_range(source, offset, size_bytes, what);
  std::string bytes(size_bytes, '\0');
  source.read_at(offset, writable_bytes(bytes));
  return bytes;
}

void Cursor::refill(std::uint64_t size_bytes) {
  if (size_bytes > end_ - position()) truncated(what_, checked_add(position(), size_bytes), end_);
  // Read-ahead grows while the reading is continuous, so a short header costs a short read.
  ahead_bytes_ = std::clamp<std::uint64_t>(ahead_bytes_ * 2, 64, std::uint64_t{64} << 10);
  const std::size_t kept = window_.size();
  const std::uint64_t added = std::min(std::max(size_bytes - kept, ahead_bytes_), end_ - next_);
  buffer_.erase(0, buffer_.size() - kept);
  buffer_.resize(kept + added);
  source_->read_at(next_, writable_bytes(buffer_).subspan(kept));
  next_ += added;
  window_ = buffer_;
}

std::string_view Cursor::take_line(std::uint64_t max_bytes) {
  std::size_t length = window_.find('\n');
  while (length == std::string_view::npos && window_.size() <= max_bytes) {
    const std::size_t searched = window_.size();
    refill(searched + 1);
    length = window_.find('\n', searched);
  }
  if (length > max_bytes) {
    fail(ErrorKind::limit, "{} has a line over the limit of {} bytes", what_, max_bytes);
  }
  return take(length + 1).substr(0, length);
}

void Cursor::skip(std::uint64_t size_bytes, std::string_view what) {
  if (size_bytes > end_ - position()) truncated(what, checked_add(position(), size_bytes), end_);
  if (size_bytes <= window_.size()) {
    window_.remove_prefix(size_bytes);
    return;
  }
  next_ = position() + size_bytes;
  window_ = {};
  ahead_bytes_ = 0;
}

}  // namespace tensorlift
