#include <cstring>
#include <new>

#include "base/fail.h"
#include "devices/backends.h"
#include "platform/memory.h"
#include "platform/threads.h"

namespace tensorlift {
namespace {

constexpr std::align_val_t kAlignment{64};

class CpuDevice final : public Device {
 public:
  Caps caps() const override {
    return {.name = "cpu", .host_addressable = true, .staging_kind = kHostStaging};
  }

  Buffer allocate(std::uint64_t size_bytes) override {
    void* memory = ::operator new(size_bytes, kAlignment, std::nothrow);
    if (memory == nullptr) {
      fail(ErrorKind::out_of_memory, "cpu is out of memory: cannot allocate {} bytes", size_bytes);
    }
    return {reinterpret_cast<std::uintptr_t>(memory),
            size_bytes,
            {memory, [](void* owned) { ::operator delete(owned, kAlignment); }}};
  }

  std::unique_ptr<Staging> staging(std::size_t size_bytes) override {
    return std::make_unique<PageableStaging>(size_bytes);
  }

  void submit(Staging& staging, Direction direction, std::span<const Copy> copies) override {
    for (const Copy& copy : copies) {
      if (copy.size_bytes == 0) continue;
      std::byte* from = &staging.bytes()[copy.staging_offset];
      std::byte* to = reinterpret_cast<std::byte*>(copy.buffer->handle) + copy.buffer_offset;
      if (direction == Direction::to_host) std::swap(from, to);
      std::memcpy(to, from, copy.size_bytes);
    }
  }

  void wait(Staging& /*staging*/) override {}
};

}  // namespace

std::vector<DeviceInfo> list_cpu() {
  return {{"cpu", fmt::format("{} usable CPUs", usable_cpus()), physical_memory_bytes()}};
}

std::shared_ptr<Device> open_cpu(int /*index*/) {
  return std::make_shared<CpuDevice>();
}

}  // namespace tensorlift
