#include "derived/decoded.h"

#include <algorithm>
#include <array>

#include "base/bytes.h"
#include "derived/derived_source.h"
#include "transfer/cast.h"

namespace tensorlift {
namespace {

class DecodedSource final : public DerivedSource {
 public:
  DecodedSource(const Extent& blocks, Codec codec)
      : DerivedSource(*blocks.source),
        blocks_(blocks),
        codec_(std::move(codec)),
        decoded_bytes_(codec_.block_values * sizeof(float)),
        size_bytes_(checked_multiply(blocks.size_bytes / codec_.block_bytes, decoded_bytes_)) {}

  std::uint64_t size() const override { return size_bytes_; }

  bool is_checked() const override {
    const auto* base = dynamic_cast<const DerivedSource*>(blocks_.source);
    return base != nullptr && base->is_checked();
  }

  void read_at(std::uint64_t offset, std::span<std::byte> out) const override {
    while (!out.empty()) {
      const std::uint64_t block = offset / decoded_bytes_;
      const std::size_t skipped = offset % decoded_bytes_;
      std::size_t done = round_down(out.size(), decoded_bytes_);
      if (skipped == 0 && done != 0) {
        done = read_blocks(block, out.first(done));
      } else {
        std::array<std::byte, kMostBlockValues * sizeof(float)> one{};
        read_blocks(block, std::span(one).first(decoded_bytes_));
        done = std::min(out.size(), decoded_bytes_ - skipped);
        std::copy_n(&one.at(skipped), done, out.begin());
      }
      offset += done;
      out = out.subspan(done);
    }
  }

 private:
  static constexpr std::size_t kStepBytes = 4096;

  // The blocks are read into the end of `out`. Decoded from the front, they never overtake those
  // that are still to come, so a read of any size takes one call and no other memory.
  std::size_t read_blocks(std::uint64_t first, std::span<std::byte> out) const {
    const std::size_t count = out.size() / decoded_bytes_;
    const std::size_t per_step = kStepBytes / codec_.block_bytes;
    const std::uint64_t start = blocks_.file_offset + (first * codec_.block_bytes);
    std::array<std::byte, kStepBytes> step{};
    if (count <= per_step || codec_.block_bytes > decoded_bytes_) {
      const std::size_t taken = std::min(count, per_step);
      const auto blocks = std::span(step).first(taken * codec_.block_bytes);
      blocks_.source->read_at(start, blocks);
      codec_.decode(blocks, out.data());
      return taken * decoded_bytes_;
    }
    const auto stored = out.last(count * codec_.block_bytes);
    blocks_.source->read_at(start, stored);
    for (std::size_t done = 0; done < count; done += per_step) {
      const auto blocks =
          std::span(step).first(std::min(per_step, count - done) * codec_.block_bytes);
      std::memcpy(blocks.data(), &stored[done * codec_.block_bytes], blocks.size());
      codec_.decode(blocks, &out[done * decoded_bytes_]);
    }
    return out.size();
  }

  Extent blocks_;
  Codec codec_;
  std::size_t decoded_bytes_;  // Of one block.
  std::uint64_t size_bytes_;
};

}  // namespace

Codec widening(DType dtype, bool big_endian) {
  return {1, element_bytes(dtype), [=](std::span<std::byte> values, std::byte* out) {
            if (big_endian) swap_bytes(values, dtype);
            cast(values, dtype, out, DType::float32);
          }};
}

std::shared_ptr<Source> decode_blocks(const Extent& blocks, Codec codec) {
  return std::make_shared<DecodedSource>(blocks, std::move(codec));
}

}  // namespace tensorlift
