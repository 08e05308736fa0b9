// The CUDA back end. It works in the primary context, which torch and the CUDA runtime use too.
#include <array>
#include <string>
#include <utility>

#include "base/fail.h"
#include "devices/backends.h"
#include "devices/cuda_driver.h"

namespace tensorlift {
namespace {

using cuda::kSuccess;

void check_available(cuda::Result result) {
  if (result == kSuccess) return;
  fail(ErrorKind::unavailable, "NVIDIA's driver answers {}", cuda::driver().describe(result));
}

int count_gpus() {
  int count = 0;
  check_available(cuda::driver().device_count(&count));
  if (count == 0) fail(ErrorKind::unavailable, "NVIDIA's driver sees no GPU");
  return count;
}

// A retained primary context.
class Gpu {
 public:
  explicit Gpu(int index) : name_(fmt::format("cuda:{}", index)) {
    const int count = count_gpus();
    if (index < 0 || index >= count) {
      fail(ErrorKind::unavailable, "NVIDIA's driver sees {} GPU{}", count, count == 1 ? "" : "s");
    }
    check(api.device_get(&ordinal_, index), "find the GPU");
    check(api.context_retain(&context_, ordinal_), "create a context");
  }

  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  ~Gpu() { api.context_release(ordinal_); }

  const std::string& name() const { return name_; }

  void check(cuda::Result result, std::string_view action) const {
    if (result == kSuccess) return;
    const bool full = result == cuda::kOutOfMemory;
    fail(full ? ErrorKind::out_of_memory : ErrorKind::device, "{} {}: cannot {} ({})", name_,
         full ? "is out of memory" : "failed", action, api.describe(result));
  }

  // Runs `work` with the context current, then gives the thread its own back.
  template <class Work>
  void enter(const Work& work) const {
    check(api.context_push(context_), "enter its context");
    cuda::Context left = nullptr;
    try {
      work();
    } catch (...) {
      api.context_pop(&left);
      throw;
    }
    check(api.context_pop(&left), "leave its context");
  }

  // The same for clean-up, which can report nothing, and so goes on whatever fails.
  template <class Work>
  void clean_up(const Work& work) const noexcept {
    const bool entered = api.context_push(context_) == kSuccess;
    work();
    cuda::Context left = nullptr;
    if (entered) api.context_pop(&left);
  }

  const cuda::Driver& api = cuda::driver();

 private:
  std::string name_;
  cuda::Ordinal ordinal_ = 0;
  cuda::Context context_ = nullptr;
};

// Each slot has a stream of its own, so waiting for one slot waits for nothing else.
class PinnedStaging final : public Staging {
 public:
  explicit PinnedStaging(const Gpu& gpu) : gpu_(gpu) {}

  ~PinnedStaging() override {
    gpu_.clean_up([this] {
      if (busy_) gpu_.api.stream_synchronize(stream_);
      if (stream_ != nullptr) gpu_.api.stream_destroy(stream_);
      if (memory_ != nullptr) gpu_.api.release_pinned(memory_);
    });
  }

  // Apart from the constructor, so that the destructor undoes a partial set-up.
  void set_up(std::size_t size_bytes, cuda::Event after) {
    gpu_.enter([&] {
      gpu_.check(gpu_.api.allocate_pinned(&memory_, size_bytes, 0), "pin host memory");
      gpu_.check(gpu_.api.stream_create(&stream_, cuda::kStreamNonBlocking), "create a stream");
      gpu_.check(gpu_.api.stream_wait_event(stream_, after, 0), "order its streams");
    });
    size_bytes_ = size_bytes;
  }

  std::span<std::byte> bytes() override { return {static_cast<std::byte*>(memory_), size_bytes_}; }

  void submit(Direction direction, std::span<const Copy> copies) {
    busy_ = true;
    gpu_.enter([&] {
      for (const Copy& copy : copies) {
        if (copy.size_bytes == 0) continue;
        const cuda::Address address = copy.buffer->handle + copy.buffer_offset;
        std::byte* host = &bytes()[copy.staging_offset];
        gpu_.check(direction == Direction::to_device
                       ? gpu_.api.copy_to_device(address, host, copy.size_bytes, stream_)
                       : gpu_.api.copy_to_host(host, address, copy.size_bytes, stream_),
                   "start a copy");
      }
    });
  }

  void wait() {
    gpu_.enter([this] { gpu_.check(gpu_.api.stream_synchronize(stream_), "finish a copy"); });
    busy_ = false;
  }

 private:
  const Gpu& gpu_;
  void* memory_ = nullptr;
  std::size_t size_bytes_ = 0;
  cuda::Stream stream_ = nullptr;
  bool busy_ = false;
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
  explicit CudaDevice(int index) : gpu_(std::make_shared<Gpu>(index)) {}

  ~CudaDevice() override {
    if (after_ != nullptr) gpu_->clean_up([this] { gpu_->api.event_destroy(after_); });
  }

  // A stream-ordered allocator may hand out memory that work queued on its stream still uses.
  void order_after(cuda::Stream stream) {
    gpu_->enter([&] {
      gpu_->check(gpu_->api.event_create(&after_, cuda::kEventDisableTiming), "create an event");
      gpu_->check(gpu_->api.event_record(after_, stream), "record an event");
    });
  }

  Caps caps() const override { return {.name = gpu_->name()}; }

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
    auto staging = std::make_unique<PinnedStaging>(*gpu_);
    staging->set_up(size_bytes, after_);
    return staging;
  }

  void submit(Staging& staging, Direction direction, std::span<const Copy> copies) override {
    dynamic_cast<PinnedStaging&>(staging).submit(direction, copies);
  }

  void wait(Staging& staging) override { dynamic_cast<PinnedStaging&>(staging).wait(); }

 private:
  std::shared_ptr<const Gpu> gpu_;
  cuda::Event after_ = nullptr;
};

}  // namespace

std::vector<DeviceInfo> list_cuda() {
  const cuda::Driver& api = cuda::driver();
  const int count = count_gpus();
  std::vector<DeviceInfo> devices;
  for (int index = 0; index < count; ++index) {
    cuda::Ordinal ordinal = 0;
    std::array<char, 256> name{};
    std::size_t memory_bytes = 0;
    check_available(api.device_get(&ordinal, index));
    check_available(api.device_name(name.data(), static_cast<int>(name.size() - 1), ordinal));
    check_available(api.device_memory(&memory_bytes, ordinal));
    devices.push_back({fmt::format("cuda:{}", index), name.data(), memory_bytes});
  }
  return devices;
}

std::shared_ptr<Device> open_cuda_after(int index, std::uintptr_t stream) {
  auto device = std::make_shared<CudaDevice>(index);
  device->order_after(reinterpret_cast<cuda::Stream>(stream));
  return device;
}

std::shared_ptr<Device> open_cuda(int index) {
  return open_cuda_after(index, 0);
}

}  // namespace tensorlift
