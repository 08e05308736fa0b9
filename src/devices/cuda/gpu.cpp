#include "devices/cuda/gpu.h"

#include <map>

#include "base/fail.h"
#include "base/per_process.h"

namespace tensorlift::cuda {
namespace {

// As many as one transfer can have slots, so that only its first creates any.
constexpr std::size_t kStreamsAtOnce = 32;

struct OpenGpus {
  std::mutex mutex;
  std::map<int, std::weak_ptr<Gpu>> by_index;
};

}  // namespace

void check_available(Result result) {
  if (result == kSuccess) return;
  fail(ErrorKind::unavailable, "NVIDIA's driver answers {}", driver().describe(result));
}

int count_gpus() {
  int count = 0;
  check_available(driver().device_count(&count));
  if (count == 0) fail(ErrorKind::unavailable, "NVIDIA's driver sees no GPU");
  return count;
}

std::shared_ptr<Gpu> Gpu::open(int index) {
  auto& gpus = per_process<OpenGpus>();
  const std::lock_guard lock(gpus.mutex);
  std::shared_ptr<Gpu> gpu = gpus.by_index[index].lock();
  if (!gpu || gpu->was_reset()) gpus.by_index[index] = gpu = std::make_shared<Gpu>(index);
  return gpu;
}

Gpu::Gpu(int index) : name_(fmt::format("cuda:{}", index)) {
  const int count = count_gpus();
  if (index < 0 || index >= count) {
    fail(ErrorKind::unavailable, "NVIDIA's driver sees {} GPU{}", count, count == 1 ? "" : "s");
  }
  check(api.device_get(&ordinal_, index), "find the GPU");
  check(api.context_retain(&context_, ordinal_), "create a context");
  has_context_id_ = api.context_id != nullptr && api.context_id(context_, &context_id_) == kSuccess;
}

Gpu::~Gpu() {
  clean_up([this] {
    for (Stream stream : streams_) api.stream_destroy(stream);
    for (Event event : events_) api.event_destroy(event);
  });
  api.context_release(ordinal_);
}

bool Gpu::was_reset() const {
  if (!has_context_id_) return false;
  unsigned long long id = 0;
  const Result result = api.context_id(context_, &id);
  return result == kSuccess ? id != context_id_
                            : result == kContextIsDestroyed || result == kInvalidContext;
}

void Gpu::check(Result result, std::string_view action) const {
  if (result == kSuccess) return;
  const bool full = result == kOutOfMemory;
  fail(full ? ErrorKind::out_of_memory : ErrorKind::device, "{} {}: cannot {} ({})", name_,
       full ? "is out of memory" : "failed", action, api.describe(result));
}

Stream Gpu::take_stream() {
  const std::lock_guard lock(mutex_);
  for (std::size_t left = streams_.empty() ? kStreamsAtOnce : 0; left > 0; --left) {
    Stream created = nullptr;
    check(api.stream_create(&created, kStreamNonBlocking), "create a stream");
    streams_.push_back(created);
  }
  Stream stream = streams_.back();
  streams_.pop_back();
  return stream;
}

Event Gpu::take_event() {
  const std::lock_guard lock(mutex_);
  Event event = nullptr;
  if (events_.empty()) {
    check(api.event_create(&event, kEventDisableTiming), "create an event");
    return event;
  }
  event = events_.back();
  events_.pop_back();
  return event;
}

void Gpu::give_back(Stream stream) {
  const std::lock_guard lock(mutex_);
  streams_.push_back(stream);
}

void Gpu::give_back(Event event) {
  const std::lock_guard lock(mutex_);
  events_.push_back(event);
}

}  // namespace tensorlift::cuda
