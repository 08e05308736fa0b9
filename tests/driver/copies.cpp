#include "driver/copies.h"

#include <cstring>
#include <utility>

#include "driver/contexts.h"

namespace substitute {
namespace {

constexpr unsigned kPreferOverlap = 1;

// One end of a copy.
struct Operand {
  std::shared_ptr<std::byte> bytes;
  bool pageable = false;
};

struct CheckedCopy {
  Operand to;
  Operand from;
  std::size_t size_bytes;
  bool reads_during_call;
};

bool is_on_device(Address address) {
  return address >= kFirstDeviceAddress;
}

Operand operand(Address address, std::size_t size_bytes, std::size_t gpu, bool may_be_peer) {
  const Machine& state = machine();
  if (is_on_device(address)) {
    Operand found{state.device.at(address, size_bytes, "the range is outside device memory")};
    require(may_be_peer || state.device.find(address, size_bytes)->second.gpu == gpu, kInvalidValue,
            "the memory is on another GPU");
    return found;
  }
  require(address != 0, kInvalidValue, "the pointer is null");
  if (!state.pinned.overlaps(address, size_bytes)) {
    return {.bytes = {reinterpret_cast<std::byte*>(address), [](std::byte*) {}}, .pageable = true};
  }
  Operand found{state.pinned.at(address, size_bytes, "the range is not within one pinned block")};
  const Block& block = state.pinned.find(address, size_bytes)->second;
  require(block.portable || block.gpu == gpu, kInvalidValue,
          "the memory is registered for another GPU only");
  return found;
}

CheckedCopy checked(const Copy& copy, std::size_t gpu, int source_order) {
  const bool between_devices = is_on_device(copy.to) && is_on_device(copy.from);
  const Operand from = operand(copy.from, copy.size_bytes, gpu, between_devices);
  return {.to = operand(copy.to, copy.size_bytes, gpu, between_devices),
          .from = from,
          .size_bytes = copy.size_bytes,
          .reads_during_call = from.pageable || source_order == kSourceDuringCall};
}

void submit(const CheckedCopy& copy, const std::shared_ptr<Stream>& stream) {
  Work work{.to = copy.to.bytes, .from = copy.from.bytes, .size_bytes = copy.size_bytes};
  if (copy.reads_during_call) {
    work.from = make_block(stream->gpu, copy.size_bytes).bytes;
    std::memcpy(work.from.get(), copy.from.bytes.get(), copy.size_bytes);
  }
  enqueue(*stream, std::move(work));
  if (copy.to.pageable || copy.from.pageable) ++machine().report.pageable_copies;
  if (copy.to.pageable) run_until(end_of(stream));
}

void check_attributes(const Batch& batch) {
  require(batch.attributes != nullptr && batch.attribute_starts != nullptr &&
              batch.attribute_count > 0 && batch.attribute_starts[0] == 0,
          kInvalidValue, "the first copy has no attributes");
  for (std::size_t i = 0; i < batch.attribute_count; ++i) {
    const std::size_t end =
        i + 1 < batch.attribute_count ? batch.attribute_starts[i + 1] : batch.count;
    require(batch.attribute_starts[i] < end, kInvalidValue, "some attributes apply to no copy");
    const CopyAttributes& attributes = batch.attributes[i];
    require(attributes.source_order >= kSourceInStreamOrder &&
                attributes.source_order <= kSourceInAnyOrder,
            kInvalidValue, "the order of access to the source is unknown");
    require(attributes.flags <= kPreferOverlap, kInvalidValue, "the flags are unknown");
  }
}

}  // namespace

Result enqueue_copy(const Copy& copy, Direction direction, Handle handle) {
  const std::shared_ptr<Stream> stream = own_stream(handle);
  if (copy.size_bytes == 0) return kSuccess;
  if (direction != Direction::by_address) {
    require(is_on_device(copy.to) == (direction == Direction::to_device) &&
                is_on_device(copy.from) == (direction == Direction::to_host),
            kInvalidValue, "the addresses do not fit the direction");
  }
  submit(checked(copy, stream->gpu, kSourceInStreamOrder), stream);
  return kSuccess;
}

Result enqueue_batch(const Batch& batch, std::size_t& failed_index, Handle handle) {
  if (machine().settings.refuses_batches) return kNotSupported;
  require(handle > kLegacyStream, kInvalidValue, "a batch cannot go on the legacy default stream");
  const std::shared_ptr<Stream> stream = own_stream(handle);
  require(batch.count > 0, kInvalidValue, "the batch is empty");
  check_attributes(batch);

  std::vector<CheckedCopy> copies;
  for (std::size_t i = 0, set = 0; i < batch.count; ++i) {
    if (set + 1 < batch.attribute_count && batch.attribute_starts[set + 1] == i) ++set;
    failed_index = i;
    require(batch.sizes[i] > 0, kInvalidValue, "a size is zero");
    copies.push_back(checked({batch.to[i], batch.from[i], batch.sizes[i]}, stream->gpu,
                             batch.attributes[set].source_order));
  }
  failed_index = SIZE_MAX;
  // A batch promises no order, so this exposes a caller that counts on the obvious one.
  for (auto copy = copies.rbegin(); copy != copies.rend(); ++copy) submit(*copy, stream);
  return kSuccess;
}

}  // namespace substitute
