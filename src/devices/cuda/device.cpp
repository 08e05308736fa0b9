// The CUDA back end. It works in the primary context, which torch and the CUDA runtime use too.
#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>

#include "base/fail.h"
#include "devices/backends.h"
#include "devices/cuda/gpu.h"
#include "platform/memory.h"

namespace tensorlift {
namespace {

using cuda::Gpu;
using cuda::kSuccess;

// Asks the driver to pin memory of ours for every GPU, which is several times quicker than having
// it allocate pinned memory, and keeps huge pages.
class Pin {
 public:
  Pin(std::shared_ptr<Gpu> gpu, std::span<std::byte> bytes)
      : gpu_(std::move(gpu)), address_(bytes.data()) {
    try {
      gpu_->enter(
          [&] { result_ = gpu_->api.pin(address_, bytes.size(), cuda::kRegisterPortable); });
    } catch (...) {
      undo();
      throw;
    }
  }

  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;

  ~Pin() { undo(); }

  cuda::Result result() const { return result_; }

  const Gpu& gpu() const { return *gpu_; }

 private:
  void undo() noexcept {
    if (result_ == kSuccess) gpu_->clean_up([this] { gpu_->api.unpin(address_); });
  }

  std::shared_ptr<Gpu> gpu_;
  void* address_;
  cuda::Result result_ = cuda::kNotSupported;
};

// It serves every GPU. While it is busy it has a stream to itself, so waiting for one slot waits
// for nothing else. If the driver will not pin it, the same copies still work, more slowly.
class CudaStaging final : public Staging {
 public:
  CudaStaging(const std::shared_ptr<Gpu>& gpu, std::size_t size_bytes) : pages_(size_bytes) {
    withhold_from_forks(bytes());
    bytes()[0] = {};  // The kernel clears a huge page now, and not under the driver's lock.
    pin_.emplace(gpu, bytes());
  }

  ~CudaStaging() override {
    if (!busy_on_) return;
    busy_on_->clean_up([this] { busy_on_->api.stream_synchronize(stream_); });
    busy_on_->give_back(stream_);
  }

  std::span<std::byte> bytes() override { return pages_.bytes(); }

  void submit(const std::shared_ptr<Gpu>& gpu, cuda::Event after, Direction direction,
              std::span<const Copy> copies) {
    if (busy_on_ != gpu) wait();
    serve(gpu);
    gpu->enter([&] {
      if (!busy_on_) stream_ = gpu->take_stream();
      busy_on_ = gpu;
      gpu->check(gpu->api.stream_wait_event(stream_, after, 0), "order its streams");
      if (copies.size() > 1 && submit_batch(direction, copies)) return;
      for (const Copy& copy : copies) submit_one(direction, copy);
    });
  }

  void wait() {
    if (!busy_on_) return;
    Gpu& gpu = *busy_on_;
    gpu.enter([&] { gpu.check(gpu.api.stream_synchronize(stream_), "finish a copy"); });
    gpu.give_back(stream_);
    busy_on_.reset();
  }

 private:
  // Holding each GPU that it has served keeps that GPU's streams for the next transfer.
  void serve(const std::shared_ptr<Gpu>& gpu) {
    if (std::ranges::find(served_, gpu) != served_.end()) return;
    std::erase_if(served_, [](const auto& each) { return each->was_reset(); });
    if (!pin_ || pin_->gpu().was_reset()) pin_.emplace(gpu, bytes());
    served_.push_back(gpu);
  }

  void submit_one(Direction direction, const Copy& copy) {
    if (copy.size_bytes == 0) return;
    const Gpu& gpu = *busy_on_;
    const cuda::Address address = copy.buffer->handle + copy.buffer_offset;
    std::byte* host = &bytes()[copy.staging_offset];
    gpu.check(direction == Direction::to_device
                  ? gpu.api.copy_to_device(address, host, copy.size_bytes, stream_)
                  : gpu.api.copy_to_host(host, address, copy.size_bytes, stream_),
              "start a copy");
  }

  // False if the driver has no such call, or refuses it. Single copies then report any real fault.
  bool submit_batch(Direction direction, std::span<const Copy> copies) {
    const cuda::Driver& api = busy_on_->api;
    if (api.copy_batch == nullptr && api.copy_batch_12 == nullptr) return false;
    std::vector<cuda::Address> to;
    std::vector<cuda::Address> from;
    std::vector<std::size_t> sizes;
    for (const Copy& copy : copies) {
      if (copy.size_bytes == 0) continue;
      to.push_back(copy.buffer->handle + copy.buffer_offset);
      from.push_back(reinterpret_cast<std::uintptr_t>(&bytes()[copy.staging_offset]));
      sizes.push_back(copy.size_bytes);
    }
    if (sizes.empty()) return true;
    if (direction == Direction::to_host) std::swap(to, from);
    cuda::CopyAttributes attributes;
    std::size_t first = 0;
    std::size_t failed = 0;
    return kSuccess == (api.copy_batch != nullptr
                            ? api.copy_batch(to.data(), from.data(), sizes.data(), sizes.size(),
                                             &attributes, &first, 1, stream_)
                            : api.copy_batch_12(to.data(), from.data(), sizes.data(), sizes.size(),
                                                &attributes, &first, 1, &failed, stream_));
  }

  Pages pages_;
  std::optional<Pin> pin_;
  std::vector<std::shared_ptr<Gpu>> served_;
  std::shared_ptr<Gpu> busy_on_;
  cuda::Stream stream_ = nullptr;
};

class Allocation {
 public:
  explicit Allocation(std::shared_ptr<const Gpu> gpu) : gpu_(std::move(gpu)) {}

  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  ~Allocation() {
    if (address != 0) gpu_->clean_up([this] { gpu_->api.release(address); });
  }

  cuda::Address address = 0;

 private:
  std::shared_ptr<const Gpu> gpu_;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : gpu_(Gpu::open(index)) {}

  ~CudaDevice() override {
    if (after_ != nullptr) gpu_->give_back(after_);
  }

  // A stream-ordered allocator may hand out memory that work queued on its stream still uses.
  void order_after(cuda::Stream stream) {
    gpu_->enter([&] {
      after_ = gpu_->take_event();
      gpu_->check(gpu_->api.event_record(after_, stream), "record an event");
    });
  }

  Caps caps() const override { return {.name = gpu_->name(), .staging_kind = "cuda"}; }

  Buffer allocate(std::uint64_t size_bytes) override {
    if (size_bytes == 0) return {};
    auto allocation = std::make_shared<Allocation>(gpu_);
    gpu_->enter([&] {
      gpu_->check(gpu_->api.allocate(&allocation->address, size_bytes),
                  fmt::format("allocate {} bytes", size_bytes));
    });
    return {allocation->address, size_bytes, allocation};
  }

  std::unique_ptr<Staging> staging(std::size_t size_bytes) override {
    return std::make_unique<CudaStaging>(gpu_, size_bytes);
  }

  void submit(Staging& staging, Direction direction, std::span<const Copy> copies) override {
    dynamic_cast<CudaStaging&>(staging).submit(gpu_, after_, direction, copies);
  }

  void wait(Staging& staging) override { dynamic_cast<CudaStaging&>(staging).wait(); }

 private:
  std::shared_ptr<Gpu> gpu_;
  cuda::Event after_ = nullptr;
};

}  // namespace

std::vector<DeviceInfo> list_cuda() {
  const cuda::Driver& api = cuda::driver();
  const int count = cuda::count_gpus();
  std::vector<DeviceInfo> devices;
  for (int index = 0; index < count; ++index) {
    cuda::Ordinal ordinal = 0;
    std::array<char, 256> name{};
    std::size_t memory_bytes = 0;
    cuda::check_available(api.device_get(&ordinal, index));
    cuda::check_available(api.device_name(name.data(), static_cast<int>(name.size() - 1), ordinal));
    cuda::check_available(api.device_memory(&memory_bytes, ordinal));
    devices.push_back({fmt::format("cuda:{}", index), name.data(), memory_bytes});
  }
  return devices;
}

std::shared_ptr<Device> open_cuda_after(int index, std::uintptr_t stream) {
  auto device = std::make_shared<CudaDevice>(index);
  device->order_after(reinterpret_cast<cuda::Stream>(stream));
  return device;
}

std::shared_ptr<void> pin_for_cuda(int index, std::span<std::byte> bytes) {
  auto pin = std::make_shared<Pin>(Gpu::open(index), bytes);
  if (pin->result() != kSuccess) {
    fail(ErrorKind::device, "{} cannot pin {} bytes ({})", pin->gpu().name(), bytes.size(),
         cuda::driver().describe(pin->result()));
  }
  return pin;
}

std::shared_ptr<Device> open_cuda(int index) {
  return open_cuda_after(index, 0);
}

}  // namespace tensorlift
