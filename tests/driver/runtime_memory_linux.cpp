// The CUDA runtime's functions for memory and copies.
#include "driver/copies.h"
#include "driver/memory.h"
#include "driver/runtime.h"

namespace substitute {
namespace {

// The values of cudaMemcpyKind that name both ends.
constexpr int kHostToDevice = 1;
constexpr int kDeviceToHost = 2;

// The values of cudaMemoryType.
constexpr int kPinnedMemory = 1;
constexpr int kDeviceMemory = 2;

// The start of cudaPointerAttributes.
struct PointerAttributes {
  int type = 0;
  int device = -2;  // cudaInvalidDeviceId.
  Address on_device = 0;
  Address on_host = 0;
};

Direction direction_of(int kind) {
  if (kind == kHostToDevice) return Direction::to_device;
  return kind == kDeviceToHost ? Direction::to_host : Direction::by_address;
}

// Freeing memory waits for the GPU that it belongs to.
void wait_for_owner(const Heap& heap, Address address) {
  const auto block = heap.blocks.find(address);
  if (block != heap.blocks.end()) machine().synchronize(block->second.gpu);
}

}  // namespace

extern "C" {

Result cudaMemGetInfo(std::size_t* free_bytes, std::size_t* total_bytes) {
  return context_call(__func__, [&](Machine& state) {
    *total_bytes = state.settings.memory_bytes;
    *free_bytes = *total_bytes - state.device.gpu_bytes.at(current_gpu());
    return kSuccess;
  });
}

Result cudaMalloc(Address* address, std::size_t size) {
  return context_call(__func__, [&](Machine&) {
    *address = 0;
    return size == 0 ? kSuccess : allocate_on_device(address, size);
  });
}

Result cudaFree(Address address) {
  return context_call(__func__, [&](Machine& state) {
    if (address == 0) return kSuccess;
    wait_for_owner(state.device, address);
    state.device.release(address);
    return kSuccess;
  });
}

Result cudaHostAlloc(void** pointer, std::size_t size, unsigned /*flags*/) {
  return context_call(__func__, [&](Machine&) {
    *pointer = nullptr;
    return size == 0 ? kSuccess : allocate_pinned(pointer, size);
  });
}

Result cudaFreeHost(void* pointer) {
  return context_call(__func__, [&](Machine& state) {
    if (pointer == nullptr) return kSuccess;
    wait_for_owner(state.pinned, address_of(pointer));
    return free_pinned(pointer);
  });
}

Result cudaHostRegister(void* pointer, std::size_t size, unsigned flags) {
  return context_call(__func__, [&](Machine&) { return register_host(pointer, size, flags); });
}

Result cudaHostUnregister(void* pointer) {
  return context_call(__func__, [&](Machine&) { return unregister_host(pointer); });
}

Result cudaPointerGetAttributes(PointerAttributes* attributes, Address address) {
  return context_call(__func__, [&](Machine& state) {
    const bool on_device = address >= kFirstDeviceAddress;
    const Heap& heap = on_device ? state.device : state.pinned;
    const auto block = heap.find(address, 1);
    *attributes = {};
    if (block == heap.blocks.end()) return kSuccess;
    *attributes = {.type = on_device ? kDeviceMemory : kPinnedMemory,
                   .device = static_cast<int>(block->second.gpu),
                   .on_device = address,
                   .on_host = on_device ? 0 : address};
    return kSuccess;
  });
}

Result cudaMemcpyAsync(Address to, Address from, std::size_t size, int kind, Handle stream) {
  return context_call(__func__, [&](Machine&) {
    return enqueue_copy({to, from, size}, direction_of(kind), stream);
  });
}

Result cudaMemcpyPeerAsync(Address to, int /*to_device*/, Address from, int /*from_device*/,
                           std::size_t size, Handle stream) {
  return context_call(__func__, [&](Machine&) {
    return enqueue_copy({to, from, size}, Direction::by_address, stream);
  });
}

}  // extern "C"
}  // namespace substitute
