#include "transfer/compare.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "manifest/index.h"
#include "plan/sizing.h"
#include "transfer/cast.h"
#include "transfer/read_back.h"

namespace tensorlift {
namespace {

class Comparer {
 public:
  Comparer(Device& device, const TransferOptions& options)
      : device_(device),
        saved_(slot_bytes_within(options.host_budget) / 2),
        cast_(saved_.size()),
        budget_(options.host_budget - (2 * saved_.size()) - Inflater::kMemoryBytes),
        slot_(budget_.borrow(device, slot_bytes_within(options.host_budget))) {}

  // Calls `report` with the size of each piece of the file that it has compared.
  template <class Report>
  void compare(const Storage& storage, const Block& block, const Buffer& buffer,
               const Report& report) {
    const std::size_t width = element_bytes(block.saved);
    const std::uint64_t step = saved_.size() / std::max(width, element_bytes(block.dtype)) * width;
    const auto piece = [&](std::uint64_t left) {
      return std::span(saved_).first(std::min(step, left));
    };
    std::optional<Inflater> inflater;
    if (storage.extent.deflated) {
      inflater.emplace(storage.extent);
      for (std::uint64_t left = block.offset_bytes; left > 0; left -= piece(left).size()) {
        inflater->read(piece(left));
      }
    }
    for (std::uint64_t done = 0; done < block.size_bytes; done += step) {
      const std::span<std::byte> bytes = piece(block.size_bytes - done);
      if (inflater) {
        inflater->read(bytes);
      } else {
        storage.extent.source->read_at(storage.extent.file_offset + block.offset_bytes + done,
                                       bytes);
      }
      if (storage.big_endian) swap_bytes(bytes, block.saved);
      if (block.is_cast()) cast(bytes, block.saved, cast_.data(), block.dtype);
      expect(buffer, block.converted(done),
             std::span(block.is_cast() ? cast_ : saved_).first(block.converted(bytes.size())));
      report(bytes.size());
    }
  }

 private:
  void expect(const Buffer& buffer, std::uint64_t offset, std::span<const std::byte> wanted) {
    const Copy copy{&buffer, offset, 0, wanted.size()};
    const auto held = slot_->staging().bytes().first(wanted.size());
    // Or a download that did nothing could pass on the bytes of the one before.
    std::ranges::transform(wanted, held.begin(), [](std::byte byte) { return ~byte; });
    download(device_, *slot_, copy);
    const auto [in_file, on_device] = std::ranges::mismatch(wanted, held);
    if (in_file == wanted.end()) return;
    fail(ErrorKind::device, "byte {} is {:#04x} on {}, but {:#04x} in the file",
         offset + static_cast<std::uint64_t>(in_file - wanted.begin()),
         std::to_integer<int>(*on_device), device_.caps().name, std::to_integer<int>(*in_file));
  }

  Device& device_;
  std::vector<std::byte> saved_;
  std::vector<std::byte> cast_;
  StagingBudget budget_;
  std::unique_ptr<BorrowedStaging> slot_;
};

}  // namespace

std::uint64_t compare_with_file(const Manifest& manifest, std::span<const Block> blocks,
                                std::span<const Buffer> buffers, std::span<Device* const> devices,
                                const TransferOptions& options) {
  std::uint64_t total_bytes = 0;
  for (const Block& block : blocks) total_bytes += block.size_bytes;
  std::uint64_t done_bytes = 0;
  const auto report = [&](std::uint64_t size_bytes) {
    done_bytes += size_bytes;
    if (options.progress) options.progress(done_bytes, total_bytes);
  };
  for (std::size_t device = 0; device < devices.size(); ++device) {
    if (devices[device] == nullptr) continue;
    Comparer comparer(*devices[device], options);
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      if (blocks[i].device != device) continue;
      try {
        comparer.compare(manifest.storages[blocks[i].storage], blocks[i], buffers[i], report);
      } catch (const Error& error) {
        throw error.about(describe_storage(manifest, blocks[i].storage));
      }
    }
  }
  return done_bytes;
}

}  // namespace tensorlift
