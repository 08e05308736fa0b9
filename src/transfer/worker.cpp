#include "transfer/worker.h"

#include <algorithm>
#include <cstring>

#include "base/crc32.h"
#include "transfer/convert.h"

namespace tensorlift {
namespace {

// Read, then checksummed, this much at a time, so that the checksum finds it in the core's cache.
constexpr std::size_t kCacheStepBytes = std::size_t{256} << 10;

}  // namespace

Worker::Worker(TransferContext& context, Device* device)
    : context_(context), to_host_(device != nullptr && device->caps().host_addressable) {
  if (device != nullptr && !to_host_) ring_ = std::make_unique<Ring>(context, *device);
}

void Worker::run(const Job& job) {
  context_.naming(job, [&] {
    if (job.inflates) return inflate(job);
    const bool cold = job.source->is_cold(job.file_offset, job.size_bytes);
    // A direct read needs memory aligned as the file offset is, which a tensor's is not.
    if (to_host_ && job.span_count == 1 && !job.casts && !cold) return read_in_place(job);
    if (job.span_count == 1 && job.casts && !cold && !job.source->is_remote()) {
      return cast_in_steps(job);
    }
    read_through_buffer(job, cold);
  });
}

void Worker::finish() {
  if (ring_) ring_->drain();
}

void Worker::read_in_place(const Job& job) {
  const Span& span = context_.plan.spans[job.first_span];
  const Block& block = context_.blocks[span.block];
  const std::span out(host_address(span.block, span.block_offset), span.size_bytes);
  read_and_checksum(job, out);
  if (context_.storage_of(block).big_endian) swap_bytes(out, block.saved);
  context_.done_bytes += span.size_bytes;
}

// Each step reuses the front of the scratch buffer, which so stays in the core's cache.
void Worker::cast_in_steps(const Job& job) {
  const Span& span = context_.plan.spans[job.first_span];
  begin_output();
  for (std::uint64_t done = 0; done < span.size_bytes; done += kCacheStepBytes) {
    const auto part =
        scratch().first(std::min<std::uint64_t>(kCacheStepBytes, span.size_bytes - done));
    job.source->read_at(job.file_offset + done, part);
    checksum(job.first_span, part);
    deliver(span.block, span.block_offset + done, part, false);
  }
  if (ring_) ring_->submit(job);
  context_.done_bytes += span.size_bytes;
}

void Worker::read_through_buffer(const Job& job, bool cold) {
  begin_output();
  const bool in_slot = ring_ && !job.casts;
  const std::span<std::byte> buffer = in_slot ? slot_ : scratch();
  const auto bytes = buffer.subspan(job.file_offset % kDirectAlignment, job.size_bytes);
  const bool direct = cold && read_direct(job, buffer);
  const bool summed = !direct && job.span_count == 1;
  if (summed) {
    read_and_checksum(job, bytes);
  } else if (!direct) {
    job.source->read_at(job.file_offset, bytes);
  }
  std::uint64_t done_bytes = 0;
  for (std::size_t id = job.first_span; id < job.first_span + job.span_count; ++id) {
    const Span& span = context_.plan.spans[id];
    const std::span<std::byte> part = part_of(job, span, bytes);
    if (!summed) checksum(id, part);
    deliver(span.block, span.block_offset, part, in_slot);
    done_bytes += span.size_bytes;
  }
  if (ring_) ring_->submit(job);
  context_.done_bytes += done_bytes;
  if (direct) context_.direct_bytes += done_bytes;
}

void Worker::inflate(const Job& job) {
  const std::uint32_t id = context_.plan.spans[job.first_span].block;
  const Block& block = context_.blocks[id];
  const auto piece = [&](std::uint64_t left) {
    return scratch().first(std::min(left, context_.plan.piece_bytes(block)));
  };
  Inflater inflater(context_.storage_of(block).extent);
  for (std::uint64_t left = block.offset_bytes; left > 0 && !context_.crew.stopping();) {
    inflater.read(piece(left));
    left -= piece(left).size();
  }
  for (std::uint64_t done = 0; done < block.size_bytes && !context_.crew.stopping();) {
    const std::span<std::byte> bytes = piece(block.size_bytes - done);
    inflater.read(bytes);
    checksum(job.first_span, bytes);
    begin_output();
    deliver(id, done, bytes, false);
    if (ring_) ring_->submit(job);
    done += bytes.size();
    context_.done_bytes += bytes.size();
  }
}

void Worker::read_and_checksum(const Job& job, std::span<std::byte> out) {
  const Block& block = context_.blocks[context_.plan.spans[job.first_span].block];
  const bool in_steps = context_.verifies(block) && !job.source->is_remote();
  const std::size_t step = in_steps ? kCacheStepBytes : out.size();
  for (std::size_t done = 0; done < out.size(); done += step) {
    const auto part = out.subspan(done, std::min(step, out.size() - done));
    job.source->read_at(job.file_offset + done, part);
    checksum(job.first_span, part);
  }
}

bool Worker::read_direct(const Job& job, std::span<std::byte> buffer) {
  const std::uint64_t begin = round_down(job.file_offset, kDirectAlignment);
  const std::uint64_t end = round_up(job.file_offset + job.size_bytes, kDirectAlignment);
  return job.source->read_direct(begin, buffer.first(end - begin));
}

void Worker::checksum(std::size_t span, std::span<const std::byte> bytes) {
  if (!context_.verifies(context_.blocks[context_.plan.spans[span].block])) return;
  context_.span_crcs[span] = crc32_update(context_.span_crcs[span], bytes);
}

void Worker::begin_output() {
  if (ring_) slot_ = ring_->acquire();
  slot_used_ = 0;
}

void Worker::deliver(std::uint32_t block, std::uint64_t block_offset, std::span<std::byte> bytes,
                     bool in_slot) {
  if (!to_host_ && !ring_) return;
  const Block& info = context_.blocks[block];
  if (context_.storage_of(info).big_endian) swap_bytes(bytes, info.saved);
  const std::size_t size_bytes = info.converted(bytes.size());
  if (size_bytes == 0) return;
  std::byte* out = bytes.data();
  if (!in_slot) {
    out = to_host_ ? host_address(block, block_offset) : &slot_[slot_used_];
    slot_used_ += round_up(size_bytes, kOutputAlignment);
    if (info.is_cast()) {
      cast(bytes, info.saved, out, info.dtype);
    } else {
      std::memcpy(out, bytes.data(), size_bytes);
    }
  }
  if (!ring_) return;
  ring_->add({&context_.buffers[block], info.converted(block_offset),
              static_cast<std::size_t>(out - slot_.data()), size_bytes});
}

std::byte* Worker::host_address(std::uint32_t block, std::uint64_t block_offset) const {
  return reinterpret_cast<std::byte*>(context_.buffers[block].handle) +
         context_.blocks[block].converted(block_offset);
}

std::span<std::byte> Worker::part_of(const Job& job, const Span& span,
                                     std::span<std::byte> bytes) const {
  const Block& block = context_.blocks[span.block];
  const std::uint64_t file_offset =
      context_.storage_of(block).extent.file_offset + block.offset_bytes + span.block_offset;
  return bytes.subspan(file_offset - job.file_offset, span.size_bytes);
}

std::span<std::byte> Worker::scratch() {
  if (!scratch_) scratch_.emplace(context_.plan.buffer_bytes);
  return scratch_->bytes();
}

}  // namespace tensorlift
