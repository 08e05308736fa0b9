// A record whose checksum is checked although it is read in pieces, in any order.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>

#include "source/extent.h"

namespace tensorlift {

class CheckedRecord {
 public:
  // The extent is not deflated.
  CheckedRecord(const Extent& extent, bool verify)
      : extent_(extent), is_sound_(!verify || !extent.crc), has_check_(!is_sound_) {}

  // Announces bytes that will be read. The rest is padding, which it then reads by itself.
  void want(std::uint64_t size_bytes) { wanted_bytes_ += size_bytes; }

  // The read that completes the wanted bytes throws if they are damaged, and so do all later ones.
  void read(std::uint64_t offset, std::span<std::byte> out);

  const Source& file() const { return *extent_.source; }

  bool has_check() const { return has_check_; }

 private:
  struct Covered {
    std::uint64_t end;
    std::uint32_t crc;
  };

  void cover(std::uint64_t offset, std::span<const std::byte> bytes);
  void cover_padding();

  Extent extent_;
  std::uint64_t wanted_bytes_ = 0;
  std::atomic<bool> is_sound_;
  bool has_check_;
  std::mutex mutex_;
  std::map<std::uint64_t, Covered> covered_;  // By where each begins. No two touch.
  std::uint64_t covered_bytes_ = 0;
};

}  // namespace tensorlift
