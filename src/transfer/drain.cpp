#include "transfer/drain.h"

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
  std::size_t flow;
  std::uint64_t offset;
  std::size_t slot_offset;
  std::size_t size_bytes;
  std::uint32_t crc = 0;
};

// What fills one slot: pieces of one device.
using Batch = std::span<Piece>;

struct Shared {
  std::span<const Outflow> flows;
  const OutputFile* file;
  bool checksums;
  Crew crew;
  std::vector<Piece> pieces{};
  std::vector<Batch> batches{};
  std::atomic<std::size_t> next_batch = 0;
  std::atomic<std::uint64_t> done_bytes = 0;
};

// By device, so that tensors share slots although another device's lie between them.
using FlowsByDevice = std::map<Device*, std::vector<std::size_t>>;

void cut(Shared& shared, const FlowsByDevice& by_device) {
  const std::size_t slot_bytes = shared.crew.sizing().slot_bytes;
  for (const auto& [device, ids] : by_device) {
    std::size_t used = 0;
    for (const std::size_t id : ids) {
      const std::uint64_t flow_bytes = shared.flows[id].buffer.size_bytes;
      for (std::uint64_t done = 0; done < flow_bytes; done += slot_bytes) {
        const std::size_t size = std::min<std::uint64_t>(slot_bytes, flow_bytes - done);
        if (used + size > slot_bytes) used = 0;
        shared.pieces.push_back({id, done, used, size});
        used += round_up(size, kOutputAlignment);
      }
    }
  }
  for (Piece& piece : shared.pieces) {
    if (piece.slot_offset == 0) shared.batches.emplace_back(&piece, 0);
    shared.batches.back() = {shared.batches.back().data(), shared.batches.back().size() + 1};
  }
}

// Has the device fill one slot while it empties the other.
class Drainer {
 public:
  Drainer(Shared& shared, unsigned number) : shared_(shared), number_(number) {}

  void run() {
    for (std::size_t next = 0; (next = shared_.next_batch++) < shared_.batches.size();) {
      if (shared_.crew.stopping()) return;
      start(shared_.batches[next]);
    }
    finish();
  }

 private:
  void start(Batch batch) {
    const Outflow& first = shared_.flows[batch[0].flow];
    if (std::exchange(device_, first.device) != first.device) {
      finish();
      if (!device_->caps().host_addressable) {
        ring_ = std::make_unique<Ring>(shared_.crew, number_, *device_, Direction::to_host);
      }
    }
    if (!ring_) return write(batch, nullptr);
    held_.at(empty_next_slot(*ring_)) = batch;
    for (const Piece& piece : batch) {
      ring_->add(
          {&shared_.flows[piece.flow].buffer, piece.offset, piece.slot_offset, piece.size_bytes});
    }
    ring_->submit([&first](const Error& error) { return error.about(first.subject); });
  }

  std::size_t empty_next_slot(Ring& ring) {
    const std::size_t position = ring.advance();
    const Batch batch = std::exchange(held_.at(position), {});
    if (!batch.empty() && !shared_.crew.stopping()) write(batch, ring.bytes().data());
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
      const Outflow& flow = shared_.flows[piece.flow];
      const std::byte* const data =
          slot != nullptr ? slot + piece.slot_offset
                          : reinterpret_cast<const std::byte*>(flow.buffer.handle + piece.offset);
      const std::span bytes(data, piece.size_bytes);
      if (shared_.checksums) piece.crc = crc32_update(0, bytes);
      const std::uint64_t to = flow.destination + piece.offset;
      if (shared_.file != nullptr) {
        shared_.file->write_at(to, bytes);
      } else {
        std::memcpy(reinterpret_cast<std::byte*>(to), data, bytes.size());
      }
      shared_.done_bytes += bytes.size();
    }
  }

  Shared& shared_;
  unsigned number_;
  Device* device_ = nullptr;
  std::unique_ptr<Ring> ring_;
  std::array<Batch, Ring::kMaxSlots> held_{};  // What each slot is being filled with.
};

}  // namespace

std::vector<std::uint32_t> drain(std::span<const Outflow> flows, const OutputFile* file,
                                 const TransferOptions& options) {
  std::uint64_t total_bytes = 0;
  FlowsByDevice by_device;
  for (std::size_t id = 0; id < flows.size(); ++id) {
    const Outflow& flow = flows[id];
    if (flow.buffer.size_bytes != 0) by_device[flow.device].push_back(id);
    total_bytes += flow.buffer.size_bytes;
    if (file == nullptr) {
      prefer_huge_pages({reinterpret_cast<std::byte*>(flow.destination), flow.buffer.size_bytes});
    }
  }
  const Sizing sizing = size_workers({.footprint_bytes = total_bytes}, options);
  Shared shared{flows, file, options.verify, Crew(sizing, total_bytes)};
  cut(shared, by_device);
  const auto report = [&] {
    if (options.progress) options.progress(shared.done_bytes, total_bytes);
  };
  report();
  shared.crew.run([&](unsigned number) { Drainer(shared, number).run(); }, report);
  for (const auto& [device, ids] : by_device) shared.crew.keep_slots_for(*device);
  report();

  std::vector<std::uint32_t> crcs(options.verify ? flows.size() : 0);
  for (const Piece& piece : shared.pieces) {
    if (options.verify)
      crcs[piece.flow] = crc32_join(crcs[piece.flow], piece.crc, piece.size_bytes);
  }
  return crcs;
}

}  // namespace tensorlift
