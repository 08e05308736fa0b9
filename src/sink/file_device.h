// A device whose buffers are ranges of a file, so that a transfer can write one.
#pragma once

#include <map>
#include <mutex>

#include "base/crc32.h"
#include "devices/backends.h"
#include "sink/output_file.h"

namespace tensorlift {

// A buffer's handle is its offset in the file.
class FileDevice final : public Device {
 public:
  explicit FileDevice(const OutputFile& file, bool sums = false) : file_(file), sums_(sums) {}

  Caps caps() const override { return {.name = "file", .staging_kind = kHostStaging}; }

  Buffer allocate(std::uint64_t size_bytes) override {
    return {std::exchange(end_, end_ + size_bytes), size_bytes, nullptr};
  }

  std::unique_ptr<Staging> staging(std::size_t size_bytes) override {
    return std::make_unique<PageableStaging>(size_bytes);
  }

  void submit(Staging& staging, Direction /*direction*/, std::span<const Copy> copies) override {
    for (const Copy& copy : copies) {
      const std::uint64_t offset = copy.buffer->handle + copy.buffer_offset;
      const auto bytes = staging.bytes().subspan(copy.staging_offset, copy.size_bytes);
      file_.write_at(offset, bytes);
      if (!sums_) continue;
      const Piece piece{bytes.size(), crc32_update(0, bytes)};
      const std::lock_guard lock(mutex_);
      pieces_[offset] = piece;
    }
  }

  void wait(Staging& /*staging*/) override {}

  // Of a buffer that has been filled, if the device `sums`.
  std::uint32_t crc_of(const Buffer& buffer) const {
    std::uint32_t crc = 0;
    const auto end = pieces_.lower_bound(buffer.handle + buffer.size_bytes);
    for (auto piece = pieces_.lower_bound(buffer.handle); piece != end; ++piece) {
      crc = crc32_join(crc, piece->second.crc, piece->second.size_bytes);
    }
    return crc;
  }

 private:
  struct Piece {
    std::size_t size_bytes;
    std::uint32_t crc;
  };

  const OutputFile& file_;
  bool sums_;
  std::uint64_t end_ = 0;
  std::mutex mutex_;
  std::map<std::uint64_t, Piece> pieces_;  // By their offsets.
};

}  // namespace tensorlift
