#include "transfer/read_back.h"

#include <algorithm>
#include <limits>

#include "base/fail.h"
#include "plan/sizing.h"

namespace tensorlift {

void download(Device& device, BorrowedStaging& slot, const Copy& copy) {
  try {
    device.submit(slot.staging(), Direction::to_host, {&copy, 1});
    device.wait(slot.staging());
  } catch (...) {
    slot.mark_failed();
    throw;
  }
}

void read_back(Device& device, const Buffer& buffer, std::uint64_t offset,
               std::span<std::byte> out) {
  if (offset > buffer.size_bytes || out.size() > buffer.size_bytes - offset) {
    fail(ErrorKind::invalid_argument, "cannot read {} bytes at offset {} of a buffer of {}",
         out.size(), offset, buffer.size_bytes);
  }
  if (out.empty()) return;
  const std::size_t slot_bytes = slot_bytes_within(kDefaultHostBudget);
  const std::string kind = device.caps().staging_kind;
  const std::size_t step = kind.empty() ? std::min(out.size(), slot_bytes)
                                        : kept_staging_bytes(kind).value_or(slot_bytes);
  StagingBudget budget(std::numeric_limits<std::uint64_t>::max());  // Its caller states none.
  const auto slot = budget.borrow(device, step);
  for (std::size_t done = 0; done < out.size(); done += step) {
    const Copy copy{&buffer, offset + done, 0, std::min(step, out.size() - done)};
    download(device, *slot, copy);
    std::ranges::copy(slot->staging().bytes().first(copy.size_bytes), &out[done]);
  }
}

}  // namespace tensorlift
