#include <algorithm>

#include "base/fail.h"
#include "tensorlift/device.h"

namespace tensorlift {

void read_back(Device& device, const Buffer& buffer, std::uint64_t offset,
               std::span<std::byte> out) {
  if (offset > buffer.size_bytes || out.size() > buffer.size_bytes - offset) {
    fail(ErrorKind::invalid_argument, "cannot read {} bytes at offset {} of a buffer of {}",
         out.size(), offset, buffer.size_bytes);
  }
  if (out.empty()) return;
  const std::size_t step = std::min(out.size(), std::size_t{2} << 20);
  const std::unique_ptr<Staging> staging = device.staging(step);
  for (std::size_t done = 0; done < out.size(); done += step) {
    const Copy copy{&buffer, offset + done, 0, std::min(step, out.size() - done)};
    device.submit(*staging, Direction::to_host, {&copy, 1});
    device.wait(*staging);
    std::ranges::copy(staging->bytes().first(copy.size_bytes), &out[done]);
  }
}

}  // namespace tensorlift
