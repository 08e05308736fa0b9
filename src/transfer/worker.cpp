#include "transfer/worker.h"

#include <algorithm>

#include "base/crc32.h"
#include "platform/memory.h"
#include "transfer/cast.h"

namespace tensorlift {
namespace {

// Read, then checksummed, this much at a time, so that the checksum finds it in the core's cache.
constexpr std::size_t kCacheStepBytes = std::size_t{256} << 10;

bool read_direct(const Job& job, std::span<std::byte> buffer) {
  const std::uint64_t begin = round_down(job.file_offset, kDirectAlignment);
  const std::uint64_t end = round_up(job.file_offset + job.size_bytes, kDirectAlignment);
  return job.source->read_direct(begin, buffer.first(end - begin));
}

}  // namespace

void Worker::run(const Job& job) {
  context_.naming(job, [&] {
    if (job.inflates) return inflate(job);
    const bool in_slot = delivery_.uploads() && !job.casts;
    const bool fits = in_slot || job.size_bytes <= payload_of(context_.plan.sizing.scratch_bytes);
    const bool cold = fits && job.source->is_cold(job.file_offset, job.size_bytes);
    const bool in_place = job.span_count == 1 && delivery_.writes_to_host() && !job.casts;
    if (in_place && !cold) return read_in_place(job);
    if (in_place && read_direct_in_place(job)) return;
    if (job.span_count > 1 || cold || in_slot) return read_through_buffer(job, in_slot, cold);
    if (job.source->is_remote()) return read_through_buffer(job, false, false);
    read_in_steps(job);
  });
}

void Worker::read_in_place(const Job& job) {
  const Span& span = context_.plan.spans[job.first_span];
  const Block& block = context_.blocks[span.block];
  const std::span out(delivery_.host_address(span.block, span.block_offset), span.size_bytes);
  // A tensor's ends are small pages, and a fault inside a read costs more than one call for all.
  if (out.size() >= kCacheStepBytes) fault_in(out);
  read_and_checksum(job, out);
  if (context_.storage_of(block).big_endian) swap_bytes(out, block.saved);
  context_.done_bytes += span.size_bytes;
}

bool Worker::read_direct_in_place(const Job& job) {
  const Span& span = context_.plan.spans[job.first_span];
  const Block& block = context_.blocks[span.block];
  const std::span out(delivery_.host_address(span.block, span.block_offset), span.size_bytes);
  const std::uint64_t begin = round_up(job.file_offset, kDirectAlignment);
  const std::uint64_t end = round_down(job.file_offset + job.size_bytes, kDirectAlignment);
  const auto address = reinterpret_cast<std::uintptr_t>(out.data());
  if (end <= begin || (address - job.file_offset) % kDirectAlignment != 0 ||
      !job.source->read_direct(begin, out.subspan(begin - job.file_offset, end - begin))) {
    return false;
  }
  read_within_page(job, job.file_offset, out.first(begin - job.file_offset));
  read_within_page(job, end, out.subspan(end - job.file_offset));
  checksum(job.first_span, out);
  if (context_.storage_of(block).big_endian) swap_bytes(out, block.saved);
  context_.done_bytes += span.size_bytes;
  context_.direct_bytes += span.size_bytes;
  return true;
}

void Worker::read_within_page(const Job& job, std::uint64_t offset, std::span<std::byte> out) {
  if (out.empty()) return;
  const auto page = scratch().first(kDirectAlignment);
  if (job.source->read_direct(round_down(offset, kDirectAlignment), page)) {
    std::ranges::copy(page.subspan(offset % kDirectAlignment, out.size()), out.begin());
  } else {
    job.source->read_at(offset, out);
  }
}

// Each step reuses the front of the scratch buffer, which so stays in the core's cache.
void Worker::read_in_steps(const Job& job) {
  const Span& span = context_.plan.spans[job.first_span];
  const std::size_t step = std::min(kCacheStepBytes, scratch().size());
  delivery_.begin(job, {&span, 1});
  for (std::uint64_t done = 0; done < span.size_bytes; done += step) {
    const auto part = scratch().first(std::min<std::uint64_t>(step, span.size_bytes - done));
    job.source->read_at(job.file_offset + done, part);
    checksum(job.first_span, part);
    delivery_.put(span.block, span.block_offset + done, part, false);
  }
  delivery_.end(job);
  context_.done_bytes += span.size_bytes;
}

void Worker::read_through_buffer(const Job& job, bool in_slot, bool cold) {
  delivery_.begin(job, context_.plan.spans_of(job));
  const std::span<std::byte> buffer = in_slot ? delivery_.slot() : scratch();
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
    delivery_.put(span.block, span.block_offset, part, in_slot);
    done_bytes += span.size_bytes;
  }
  delivery_.end(job);
  context_.done_bytes += done_bytes;
  if (direct) context_.direct_bytes += done_bytes;
}

void Worker::inflate(const Job& job) {
  const std::uint32_t id = context_.plan.spans[job.first_span].block;
  const Block& block = context_.blocks[id];
  const std::uint64_t step =
      std::min<std::uint64_t>(context_.plan.piece_bytes(block), scratch().size());
  const auto piece = [&](std::uint64_t left) { return scratch().first(std::min(left, step)); };
  Inflater inflater(context_.storage_of(block).extent);
  for (std::uint64_t left = block.offset_bytes; left > 0 && !context_.group.stopping();) {
    inflater.read(piece(left));
    left -= piece(left).size();
  }
  for (std::uint64_t done = 0; done < block.size_bytes && !context_.group.stopping();) {
    const std::span<std::byte> bytes = piece(block.size_bytes - done);
    inflater.read(bytes);
    checksum(job.first_span, bytes);
    const Span span{id, done, bytes.size()};
    delivery_.begin(job, {&span, 1});
    delivery_.put(id, done, bytes, false);
    delivery_.end(job);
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

void Worker::checksum(std::size_t span, std::span<const std::byte> bytes) {
  if (!context_.verifies(context_.blocks[context_.plan.spans[span].block])) return;
  context_.span_crcs[span] = crc32_update(context_.span_crcs[span], bytes);
}

std::span<std::byte> Worker::part_of(const Job& job, const Span& span,
                                     std::span<std::byte> bytes) const {
  const Block& block = context_.blocks[span.block];
  const std::uint64_t file_offset =
      context_.storage_of(block).extent.file_offset + block.offset_bytes + span.block_offset;
  return bytes.subspan(file_offset - job.file_offset, span.size_bytes);
}

std::span<std::byte> Worker::scratch() {
  if (!scratch_) {
    scratch_ = context_.group.budget().borrow_scratch(context_.plan.sizing.scratch_bytes);
  }
  return scratch_->staging().bytes();
}

}  // namespace tensorlift
