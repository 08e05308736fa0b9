#include "driver/contexts.h"

namespace substitute {
namespace {

// Not a vector, which would be gone when torch's static destructors call the runtime.
thread_local std::array<Handle, 64> context_stack;
thread_local std::size_t context_depth = 0;

}  // namespace

bool has_current_context() {
  return context_depth > 0;
}

Handle current_context() {
  require(has_current_context(), kInvalidContext, "no context is current");
  return context_stack.at(context_depth - 1);
}

void push_context(Handle context) {
  require(context_depth < context_stack.size(), kInvalidContext,
          "contexts are pushed and never popped");
  context_stack.at(context_depth++) = context;
}

Handle pop_context() {
  const Handle context = current_context();
  --context_depth;
  return context;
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

std::shared_ptr<Stream> own_stream(Handle handle) {
  std::shared_ptr<Stream> stream = stream_of(handle);
  require(stream->gpu == current_gpu(), kInvalidContext, "the stream is of another context");
  return stream;
}

Event& event_of(Handle handle) {
  require(machine().events.contains(handle), kInvalidHandle, "there is no such event");
  return machine().events.at(handle);
}

Result create_stream(Handle* stream, unsigned flags) {
  require(flags <= kStreamNonBlocking, kInvalidValue, "the flags are unknown");
  const Stream created{.gpu = current_gpu(), .blocking = flags != kStreamNonBlocking};
  *stream = machine().next_handle++;
  machine().streams.emplace(*stream, std::make_shared<Stream>(created));
  return kSuccess;
}

Result create_event(Handle* event) {
  const Event created{current_gpu()};
  *event = machine().next_handle++;
  machine().events.emplace(*event, created);
  return kSuccess;
}

Result record_event(Handle event, Handle stream) {
  require(event_of(event).gpu == stream_of(stream)->gpu, kInvalidHandle,
          "the event and the stream are of different contexts");
  event_of(event).marker = end_of(stream_of(stream));
  return kSuccess;
}

Result wait_for_event(Handle stream, Handle event, unsigned flags) {
  require(flags == 0, kInvalidValue, "the flags are valid only in a capture");
  stream_of(stream)->queue.push_back({.after = event_of(event).marker});
  return kSuccess;
}

}  // namespace substitute
