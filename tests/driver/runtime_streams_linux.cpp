// The CUDA runtime's functions for streams and events.
#include "driver/runtime.h"

namespace substitute {
extern "C" {

Result cudaDeviceSynchronize() {
  return context_call(__func__, [](Machine& state) {
    state.synchronize(current_gpu());
    return kSuccess;
  });
}

Result cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return context_call(__func__, [&](Machine&) {
    *least = 0;
    *greatest = -1;  // torch makes 32 streams for each priority.
    return kSuccess;
  });
}

Result cudaStreamCreateWithPriority(Handle* stream, unsigned flags, int /*priority*/) {
  return context_call(__func__, [&](Machine&) { return create_stream(stream, flags); });
}

Result cudaStreamWaitEvent(Handle stream, Handle event, unsigned flags) {
  return handle_call(__func__, stream,
                     [&](Machine&) { return wait_for_event(stream, event, flags); });
}

Result cudaStreamQuery(Handle stream) {
  return handle_call(__func__, stream, [&](Machine&) {
    return stream_of(stream)->queue.empty() ? kSuccess : kNotReady;
  });
}

Result cudaStreamSynchronize(Handle stream) {
  return handle_call(__func__, stream, [&](Machine&) {
    run_until(end_of(stream_of(stream)));
    return kSuccess;
  });
}

// There are no graphs, so no stream is ever being captured.
Result cudaStreamIsCapturing(Handle stream, int* status) {
  return handle_call(__func__, stream, [&](Machine&) {
    *status = 0;
    return kSuccess;
  });
}

// Both forms have further results, which mean nothing outside a capture.
Result cudaStreamGetCaptureInfo(Handle stream, int* status) {
  return cudaStreamIsCapturing(stream, status);
}

Result cudaStreamGetCaptureInfo_v2(Handle stream, int* status) {
  return cudaStreamIsCapturing(stream, status);
}

Result cudaThreadExchangeStreamCaptureMode(int* /*mode*/) {
  return kSuccess;
}

Result cudaEventCreateWithFlags(Handle* event, unsigned /*flags*/) {
  return context_call(__func__, [&](Machine&) { return create_event(event); });
}

Result cudaEventRecord(Handle event, Handle stream) {
  return handle_call(__func__, stream, [&](Machine&) { return record_event(event, stream); });
}

Result cudaEventRecordWithFlags(Handle event, Handle stream, unsigned /*flags*/) {
  return handle_call(__func__, stream, [&](Machine&) { return record_event(event, stream); });
}

Result cudaEventQuery(Handle event) {
  return handle_call(__func__, event, [&](Machine&) {
    return is_reached(event_of(event).marker) ? kSuccess : kNotReady;
  });
}

Result cudaEventSynchronize(Handle event) {
  return handle_call(__func__, event, [&](Machine&) {
    run_until(event_of(event).marker);
    return kSuccess;
  });
}

Result cudaEventDestroy(Handle event) {
  return handle_call(__func__, event, [&](Machine& state) {
    require(state.events.erase(event) == 1, kInvalidHandle, "there is no such event");
    return kSuccess;
  });
}

}  // extern "C"
}  // namespace substitute
