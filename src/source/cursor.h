// Reads a range of a source from front to back, for the parsers.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/bytes.h"
#include "tensorlift/source.h"

namespace tensorlift {

// Throws the `corrupt` error for a file that ends before `what` does.
[[noreturn]] void truncated(std::string_view what, std::uint64_t needed_bytes,
                            std::uint64_t present_bytes);

// Throws `truncated` unless the range lies inside the source.
void require_range(const Source& source, std::uint64_t offset, std::uint64_t size_bytes,
                   std::string_view what);

std::string read_range(const Source& source, std::uint64_t offset, std::uint64_t size_bytes,
                       std::string_view what);

// Borrows its source, or its bytes. A view that it returns lasts until the next call.
class Cursor {
 public:
  // `what` names the thing being read, should it end too soon.
  Cursor(const Source& source, std::uint64_t begin, std::uint64_t end, std::string_view what)
      : source_(&source), next_(begin), end_(end), what_(what) {}

  Cursor(std::string_view bytes, std::string_view what) : Cursor(bytes, bytes.size(), what) {}

  Cursor(const Cursor&) = delete;
  Cursor& operator=(const Cursor&) = delete;
  ~Cursor() = default;

  std::uint64_t position() const { return next_ - window_.size(); }

  // A cursor at the same position, which moves on its own.
  Cursor branch() const {
    if (source_ != nullptr) return {*source_, position(), end_, what_};
    return {window_, end_, what_};
  }

  std::string_view take(std::uint64_t size_bytes) {
    if (size_bytes > window_.size()) refill(size_bytes);
    const std::string_view taken = window_.substr(0, size_bytes);
    window_.remove_prefix(size_bytes);
    return taken;
  }

  template <class T>
  T take() {
    return field<T>(take(sizeof(T)), 0);
  }

  // Consumes the newline too, and leaves it out.
  std::string_view take_line(std::uint64_t max_bytes);

  // Moves on without reading. `what` names the bytes passed over.
  void skip(std::uint64_t size_bytes, std::string_view what);

 private:
  Cursor(std::string_view last_bytes, std::uint64_t end, std::string_view what)
      : window_(last_bytes), next_(end), end_(end), what_(what) {}

  void refill(std::uint64_t size_bytes);

  const Source* source_ = nullptr;
  std::string buffer_;
  std::string_view window_;  // Read, but not yet taken.
  std::uint64_t next_;       // The offset just past the window.
  std::uint64_t end_;
  std::uint64_t ahead_bytes_ = 0;
  std::string_view what_;
};

}  // namespace tensorlift
