#include "transfer/drain.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/crc32.h"
#include "base/system.h"
#include "plan/plan.h"
#include "transfer/crew.h"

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
  std::size_t slot_bytes;
  std::vector<Piece> pieces{};
  std::vector<Batch> batches{};
  std::atomic<std::size_t> next_batch = 0;
  std::atomic<std::uint64_t> done_bytes = 0;
  Crew crew{};
};

void cut(Shared& shared) {
  std::size_t used = 0;
  const Device* device = nullptr;
  for (std::size_t id = 0; id < shared.flows.size(); ++id) {
    const Outflow& flow = shared.flows[id];
    for (std::uint64_t done = 0; done < flow.buffer.size_bytes; done += shared.slot_bytes) {
      const std::size_t size =
          std::min<std::uint64_t>(shared.slot_bytes, flow.buffer.size_bytes - done);
      if (std::exchange(device, flow.device) != flow.device || used + size > shared.slot_bytes)
        used = 0;
      shared.pieces.push_back({id, done, used, size});
      used += round_up(size, kOutputAlignment);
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
  explicit Drainer(Shared& shared) : shared_(shared) {}

  Drainer(const Drainer&) = delete;
  Drainer& operator=(const Drainer&) = delete;

  ~Drainer() {
    for (const Slot& slot : slots_) {
      if (slot.relayed.valid()) slot.relayed.wait();
    }
  }

  void run() {
    std::size_t turn = 0;
    for (std::size_t next = 0; (next = shared_.next_batch++) < shared_.batches.size(); turn ^= 1) {
      if (shared_.crew.stopping()) return;
      start(slots_[turn], shared_.batches[next]);
      finish(slots_[turn ^ 1]);
    }
    finish(slots_[turn ^ 1]);
  }

 private:
  struct Slot {
    Device* device = nullptr;
    std::unique_ptr<Staging> staging;
    Batch batch;
    std::vector<Copy> copies;
    std::future<void> relayed;
  };

  template <class Work>
  void naming(const Slot& slot, const Work& work) const {
    try {
      work();
    } catch (const Error& error) {
      throw error.about(shared_.flows[slot.batch[0].flow].subject);
    }
  }

  void start(Slot& slot, Batch batch) {
    Device* const device = shared_.flows[batch[0].flow].device;
    if (std::exchange(slot.device, device) != device) slot.staging.reset();
    slot.batch = batch;
    const Caps caps = device->caps();
    if (caps.host_addressable) return;
    slot.copies.clear();
    for (const Piece& piece : batch) {
      slot.copies.push_back(
          {&shared_.flows[piece.flow].buffer, piece.offset, piece.slot_offset, piece.size_bytes});
    }
    naming(slot, [&] {
      if (!slot.staging) slot.staging = device->staging(shared_.slot_bytes);
      if (!caps.caller_thread) device->submit(*slot.staging, Direction::to_host, slot.copies);
    });
    if (!caps.caller_thread) return;
    slot.relayed = shared_.crew.post([this, &slot] {
      naming(slot, [&] {
        slot.device->submit(*slot.staging, Direction::to_host, slot.copies);
        slot.device->wait(*slot.staging);
      });
    });
  }

  void finish(Slot& slot) {
    if (slot.batch.empty()) return;
    if (slot.relayed.valid()) {
      slot.relayed.get();
    } else if (slot.staging) {
      naming(slot, [&] { slot.device->wait(*slot.staging); });
    }
    for (Piece& piece : std::exchange(slot.batch, {})) {
      const Outflow& flow = shared_.flows[piece.flow];
      const std::byte* const data =
          slot.staging ? &slot.staging->bytes()[piece.slot_offset]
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
  std::array<Slot, 2> slots_;
};

}  // namespace

std::vector<std::uint32_t> drain(std::span<const Outflow> flows, const OutputFile* file,
                                 const TransferOptions& options) {
  std::uint64_t total_bytes = 0;
  for (const Outflow& flow : flows) {
    total_bytes += flow.buffer.size_bytes;
    if (file == nullptr) {
      prefer_huge_pages({reinterpret_cast<std::byte*>(flow.destination), flow.buffer.size_bytes});
    }
  }
  const Sizing sizing = size_workers({.footprint_bytes = total_bytes}, options);
  Shared shared{flows, file, options.verify, sizing.buffer_bytes};
  cut(shared);
  const auto report = [&] {
    if (options.progress) options.progress(shared.done_bytes, total_bytes);
  };
  report();
  shared.crew.run(sizing.workers, [&](unsigned /*number*/) { Drainer(shared).run(); }, report);
  report();

  std::vector<std::uint32_t> crcs(options.verify ? flows.size() : 0);
  for (const Piece& piece : shared.pieces) {
    if (options.verify)
      crcs[piece.flow] = crc32_join(crcs[piece.flow], piece.crc, piece.size_bytes);
  }
  return crcs;
}

}  // namespace tensorlift
