#include "driver/memory.h"

#include <algorithm>

#include "driver/contexts.h"

namespace substitute {
namespace {

constexpr unsigned kRegisterFlags = 0xf;

void raise_peak(std::uint64_t& peak, const Heap& heap) {
  peak = std::max(peak, heap.used_bytes());
}

Result pin(const Block& block) {
  Machine& state = machine();
  state.pinned.add(address_of(block.bytes.get()), block);
  ++state.report.pins;
  raise_peak(state.report.peak_pinned_bytes, state.pinned);
  return kSuccess;
}

bool is_registered(const void* pointer) {
  const auto block = machine().pinned.blocks.find(address_of(pointer));
  return block != machine().pinned.blocks.end() && block->second.registered;
}

}  // namespace

Result allocate_on_device(Address* address, std::size_t size_bytes) {
  Machine& state = machine();
  const std::size_t gpu = current_gpu();
  require(size_bytes > 0, kInvalidValue, "the size is zero");
  if (size_bytes > state.settings.memory_bytes - state.device.gpu_bytes.at(gpu))
    return kOutOfMemory;
  *address = state.next_address;
  state.next_address += (size_bytes / 256 + 1) * 256;
  state.device.add(*address, make_block(gpu, size_bytes));
  raise_peak(state.report.peak_device_bytes, state.device);
  return kSuccess;
}

Result allocate_pinned(void** pointer, std::size_t size_bytes) {
  const std::size_t gpu = current_gpu();
  require(size_bytes > 0, kInvalidValue, "the size is zero");
  if (machine().settings.refuses_pinning) return kOutOfMemory;
  const Block block = make_block(gpu, size_bytes);
  *pointer = block.bytes.get();
  return pin(block);
}

Result free_pinned(void* pointer) {
  require(!is_registered(pointer), kInvalidValue, "the memory was registered, not allocated");
  machine().pinned.release(address_of(pointer));
  return kSuccess;
}

Result register_host(void* pointer, std::size_t size_bytes, unsigned flags) {
  const std::size_t gpu = current_gpu();
  require(pointer != nullptr && size_bytes > 0, kInvalidValue, "the range is empty");
  require((flags & ~kRegisterFlags) == 0, kInvalidValue, "the flags are unknown");
  require(!machine().pinned.overlaps(address_of(pointer), size_bytes), kAlreadyRegistered,
          "some of the range is pinned already");
  if (machine().settings.refuses_pinning) return kOutOfMemory;
  return pin({.gpu = gpu,
              .size_bytes = size_bytes,
              .bytes = {static_cast<std::byte*>(pointer), [](std::byte*) {}},
              .registered = true,
              .portable = (flags & kRegisterPortable) != 0});
}

Result unregister_host(void* pointer) {
  require(is_registered(pointer), kNotRegistered, "no registered range starts there");
  machine().pinned.release(address_of(pointer));
  return kSuccess;
}

}  // namespace substitute
