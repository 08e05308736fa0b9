#include "transfer/delivery.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "transfer/cast.h"

namespace tensorlift {
namespace {

// Whether `held` is what the block's cast makes of `saved`.
bool is_same(const Block& block, std::span<const std::byte> saved, const std::byte* held) {
  if (!block.is_cast()) return std::memcmp(saved.data(), held, saved.size()) == 0;
  constexpr std::size_t kStepBytes = 2048;
  std::array<std::byte, kStepBytes * sizeof(double)> wanted;  // NOLINT(*-member-init): an output.
  for (std::size_t done = 0; done < saved.size(); done += kStepBytes) {
    const auto part = saved.subspan(done, std::min(kStepBytes, saved.size() - done));
    cast(part, block.saved, wanted.data(), block.dtype);
    if (std::memcmp(wanted.data(), held + block.converted(done), block.converted(part.size())) != 0)
      return false;
  }
  return true;
}

}  // namespace

Delivery::Delivery(TransferContext& context, unsigned worker, Device* device)
    : context_(context), is_host_(device != nullptr && device->caps().host_addressable) {
  if (device == nullptr || is_host_) return;
  ring_.emplace(context.group, worker, *device,
                context.compares() ? Direction::to_host : Direction::to_device);
}

std::byte* Delivery::host_address(std::uint32_t block, std::uint64_t block_offset) const {
  return reinterpret_cast<std::byte*>(context_.buffers[block].handle) +
         context_.blocks[block].converted(block_offset);
}

void Delivery::begin(const Job& job, std::span<const Span> pieces) {
  if (!ring_) return;
  ring_->advance();
  slot_ = ring_->bytes();
  slot_used_ = 0;
  if (!context_.compares()) return;
  // The device sends its bytes while the worker reads the file's.
  std::size_t used = 0;
  for (const Span& piece : pieces) {
    const Block& block = context_.blocks[piece.block];
    const std::size_t size_bytes = block.converted(piece.size_bytes);
    ring_->add(
        {&context_.buffers[piece.block], block.converted(piece.block_offset), used, size_bytes});
    used += round_up(size_bytes, kOutputAlignment);
  }
  submit(job);
}

void Delivery::put(std::uint32_t block, std::uint64_t block_offset, std::span<std::byte> bytes,
                   bool in_slot) {
  if (!is_host_ && !ring_) return;
  const Block& info = context_.blocks[block];
  if (context_.storage_of(info).big_endian) swap_bytes(bytes, info.saved);
  const std::size_t size_bytes = info.converted(bytes.size());
  if (size_bytes == 0) return;
  std::byte* const out = in_slot ? bytes.data() : claim(block, block_offset, size_bytes);
  if (context_.compares()) {
    if (ring_) ring_->wait();
    if (!is_same(info, bytes, out)) context_.differs[block] = true;
    return;
  }
  if (info.is_cast()) {
    if (cast(bytes, info.saved, out, info.dtype) && context_.overflows != nullptr) {
      context_.overflows->examine(info, block_offset, bytes);
    }
  } else if (!in_slot) {
    std::memcpy(out, bytes.data(), size_bytes);
  }
  if (!ring_) return;
  ring_->add({&context_.buffers[block], info.converted(block_offset),
              static_cast<std::size_t>(out - slot_.data()), size_bytes});
}

void Delivery::end(const Job& job) {
  if (uploads()) submit(job);
}

void Delivery::finish() {
  if (ring_) ring_->finish();
}

void Delivery::submit(const Job& job) {
  if (!ring_) return;
  ring_->submit([this, &job](const Error& error) { return context_.named(error, job); });
}

// Where the host has these bytes of the buffer.
std::byte* Delivery::claim(std::uint32_t block, std::uint64_t block_offset,
                           std::size_t size_bytes) {
  if (is_host_) return host_address(block, block_offset);
  return &slot_[std::exchange(slot_used_, slot_used_ + round_up(size_bytes, kOutputAlignment))];
}

}  // namespace tensorlift
