#include "derived/checked_record.h"

#include <algorithm>
#include <vector>

#include "base/crc32.h"
#include "base/fail.h"

namespace tensorlift {

void CheckedRecord::read(std::uint64_t offset, std::span<std::byte> out) {
  naming_file(file().name(), [&] {
    file().read_at(extent_.file_offset + offset, out);
    if (is_sound_ || out.empty()) return;
    const std::lock_guard lock(mutex_);
    cover(offset, out);
    if (covered_bytes_ < std::min(wanted_bytes_, extent_.size_bytes)) return;
    cover_padding();
    check_crc32(extent_.crc.value_or(0), covered_.begin()->second.crc);
    is_sound_ = true;
  });
}

// Bytes that were covered before are passed over, so loads that overlap do not disturb each other.
void CheckedRecord::cover(std::uint64_t offset, std::span<const std::byte> bytes) {
  const std::uint64_t end = offset + bytes.size();
  auto run = covered_.upper_bound(offset);
  if (run == covered_.begin() || std::prev(run)->second.end < offset) {
    run = covered_.emplace(offset, Covered{offset, 0}).first;
  } else {
    --run;
  }
  for (Covered& own = run->second; own.end < end;) {
    const auto next = std::next(run);
    const bool meets = next != covered_.end() && next->first <= end;
    const auto fresh = bytes.subspan(own.end - offset, (meets ? next->first : end) - own.end);
    own = {own.end + fresh.size(), crc32_update(own.crc, fresh)};
    covered_bytes_ += fresh.size();
    if (!meets) break;
    own = {next->second.end, crc32_join(own.crc, next->second.crc, next->second.end - own.end)};
    covered_.erase(next);
  }
}

void CheckedRecord::cover_padding() {
  constexpr std::uint64_t kStepBytes = std::uint64_t{64} << 10;
  std::vector<std::byte> padding;
  while (covered_bytes_ < extent_.size_bytes) {
    const std::uint64_t begin = covered_.begin()->first == 0 ? covered_.begin()->second.end : 0;
    const auto next = covered_.upper_bound(begin);
    const std::uint64_t end = next == covered_.end() ? extent_.size_bytes : next->first;
    padding.resize(std::min(end - begin, kStepBytes));
    file().read_at(extent_.file_offset + begin, padding);
    cover(begin, padding);
  }
}

}  // namespace tensorlift
