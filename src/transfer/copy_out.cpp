#include "transfer/copy_out.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>

#include "base/crc32.h"
#include "plan/plan.h"
#include "platform/memory.h"
#include "transfer/ring.h"

namespace tensorlift {
namespace {

struct Piece {
  std::size_t copy;
  std::uint64_t offset;
  std::size_t slot_offset;
  std::size_t size_bytes;
  std::uint32_t crc = 0;
};

// What fills one slot: pieces of one device.
using Batch = std::span<Piece>;

struct CopyOutContext {
  std::span<const CopyOut> copies;
  const OutputFile* file;
  bool checksums;
  WorkerGroup group;
  std::vector<Piece> pieces{};
  std::vector<Batch> batches{};
  std::atomic<std::size_t> next_batch = 0;
  std::atomic<std::uint64_t> done_bytes = 0;
};

// By device, so that tensors share slots although another device's lie between them.
using CopiesByDevice = std::map<Device*, std::vector<std::size_t>>;

void make_batches(CopyOutContext& context, const CopiesByDevice& by_device) {
  const std::size_t slot_bytes = context.group.sizing().slot_bytes;
  for (const auto& [device, ids] : by_device) {
    std::size_t used = 0;
    for (const std::size_t id : ids) {
      const std::uint64_t copy_bytes = context.copies[id].buffer.size_bytes;
      for (std::uint64_t done = 0; done < copy_bytes; done += slot_bytes) {
        const std::size_t size = std::min<std::uint64_t>(slot_bytes, copy_bytes - done);
        if (used + size > slot_bytes) used = 0;
        context.pieces.push_back({id, done, used, size});
        used += round_up(size, kOutputAlignment);
      }
    }
  }
  for (Piece& piece : context.pieces) {
    if (piece.slot_offset == 0) context.batches.emplace_back(&piece, 0);
    context.batches.back() = {context.batches.back().data(), context.batches.back().size() + 1};
  }
}

// Has the device fill one slot while it empties the other.
class CopyOutWorker {
 public:
  CopyOutWorker(CopyOutContext& context, unsigned number) : context_(context), number_(number) {}

  void run() {
    for (std::size_t next = 0; (next = context_.next_batch++) < context_.batches.size();) {
      if (context_.group.stopping()) return;
      start(context_.batches[next]);
    }
    finish();
  }

 private:
  void start(Batch batch) {
    const CopyOut& first = context_.copies[batch[0].copy];
    if (std::exchange(device_, first.device) != first.device) {
      finish();
      if (!device_->caps().host_addressable) {
        ring_ = std::make_unique<Ring>(context_.group, number_, *device_, Direction::to_host);
      }
    }
    if (!ring_) return write(batch, nullptr);
    held_.at(empty_next_slot(*ring_)) = batch;
    for (const Piece& piece : batch) {
      ring_->add(
          {&context_.copies[piece.copy].buffer, piece.offset, piece.slot_offset, piece.size_bytes});
    }
    ring_->submit([&first](const Error& error) { return error.about(first.label); });
  }

  std::size_t empty_next_slot(Ring& ring) {
    const std::size_t position = ring.advance();
    const Batch batch = std::exchange(held_.at(position), {});
    if (!batch.empty() && !context_.group.stopping()) write(batch, ring.bytes().data());
    return position;
  }

  void finish() {
    if (!ring_) return;
    for (std::size_t left = ring_->size(); left > 0; --left) empty_next_slot(*ring_);
    ring_.reset();
  }

  // With no slot, the buffers are host memory.
  void write(Batch batch, const std::byte* slot) {
    for (Piece& piece : batch) {
      const CopyOut& copy = context_.copies[piece.copy];
      const std::byte* const data =
          slot != nullptr ? slot + piece.slot_offset
                          : reinterpret_cast<const std::byte*>(copy.buffer.handle + piece.offset);
      const std::span bytes(data, piece.size_bytes);
      if (context_.checksums) piece.crc = crc32_update(0, bytes);
      const std::uint64_t to = copy.destination + piece.offset;
      if (context_.file != nullptr) {
        context_.file->write_at(to, bytes);
      } else {
        std::memcpy(reinterpret_cast<std::byte*>(to), data, bytes.size());
      }
      context_.done_bytes += bytes.size();
    }
  }

  CopyOutContext& context_;
  unsigned number_;
  Device* device_ = nullptr;
  std::unique_ptr<Ring> ring_;
  std::array<Batch, Ring::kMaxSlots> held_{};  // What each slot is being filled with.
};

}  // namespace

std::vector<std::uint32_t> copy_out(std::span<const CopyOut> copies, const OutputFile* file,
                                    const TransferOptions& options) {
  std::uint64_t total_bytes = 0;
  CopiesByDevice by_device;
  for (std::size_t id = 0; id < copies.size(); ++id) {
    const CopyOut& copy = copies[id];
    if (copy.buffer.size_bytes != 0) by_device[copy.device].push_back(id);
    total_bytes += copy.buffer.size_bytes;
    if (file == nullptr) {
      prefer_huge_pages({reinterpret_cast<std::byte*>(copy.destination), copy.buffer.size_bytes});
    }
  }
  const Sizing sizing = size_workers({.footprint_bytes = total_bytes}, options);
  CopyOutContext context{copies, file, options.verify, WorkerGroup(sizing, total_bytes)};
  make_batches(context, by_device);
  const auto report = [&] {
    if (options.progress) options.progress(context.done_bytes, total_bytes);
  };
  report();
  context.group.run([&](unsigned number) { CopyOutWorker(context, number).run(); }, report);
  for (const auto& [device, ids] : by_device) context.group.keep_slots_for(*device);
  report();

  std::vector<std::uint32_t> crcs(options.verify ? copies.size() : 0);
  for (const Piece& piece : context.pieces) {
    if (options.verify)
      crcs[piece.copy] = crc32_join(crcs[piece.copy], piece.crc, piece.size_bytes);
  }
  return crcs;
}

}  // namespace tensorlift
