#include "driver/contexts.h"

namespace substitute {
namespace {

constexpr Handle kLastDefaultStream = 2;  // Null, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.

}  // namespace

std::vector<Handle>& context_stack() {
  thread_local std::vector<Handle> stack;
  return stack;
}

Handle current_context() {
  require(!context_stack().empty(), kInvalidContext, "no context is current");
  return context_stack().back();
}

std::size_t checked_gpu(int device) {
  require(device >= 0 && device < kGpus, kInvalidDevice, "there is no such device");
  return static_cast<std::size_t>(device);
}

std::size_t retained_gpu(Handle context) {
  const std::size_t gpu = context - kFirstContext;
  require(gpu < kGpus && machine().gpus.at(gpu).retains > 0, kInvalidContext,
          "the context is not retained");
  return gpu;
}

std::size_t current_gpu() {
  const std::size_t gpu = retained_gpu(current_context());
  require(machine().gpus.at(gpu).context_id != 0, kContextIsDestroyed,
          "the current context has been reset");
  return gpu;
}

void create_context(std::size_t gpu) {
  std::uint64_t& id = machine().gpus.at(gpu).context_id;
  if (id == 0) id = machine().next_context_id++;
}

std::shared_ptr<Stream> stream_of(Handle handle) {
  if (handle <= kLastDefaultStream) return machine().gpus.at(current_gpu()).default_stream;
  require(machine().streams.contains(handle), kInvalidHandle, "there is no such stream");
  return machine().streams.at(handle);
}

Event& event_of(Handle handle) {
  require(machine().events.contains(handle), kInvalidHandle, "there is no such event");
  return machine().events.at(handle);
}

}  // namespace substitute
