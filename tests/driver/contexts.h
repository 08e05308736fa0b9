// The calling thread's context, and what handles mean under it. The caller holds the machine's
// lock. A handle that is not valid throws Misuse.
#pragma once

#include "driver/machine.h"

namespace substitute {

// That of GPU 0. A primary context keeps its handle when it is reset.
inline constexpr Handle kFirstContext = 0x100;

inline constexpr Handle kLegacyStream = 1;
inline constexpr Handle kLastDefaultStream = 2;  // After null and CU_STREAM_LEGACY: the thread's.

bool has_current_context();
Handle current_context();
void push_context(Handle context);
Handle pop_context();

std::size_t checked_gpu(int device);

// The GPU of a context that is retained, though it may have been reset.
std::size_t retained_gpu(Handle context);

std::size_t current_gpu();

// Does nothing if the GPU has one.
void create_context(std::size_t gpu);

std::shared_ptr<Stream> stream_of(Handle handle);

// Also requires that it is of the current context.
std::shared_ptr<Stream> own_stream(Handle handle);

Event& event_of(Handle handle);

Result create_stream(Handle* stream, unsigned flags);
Result create_event(Handle* event);
Result record_event(Handle event, Handle stream);
Result wait_for_event(Handle stream, Handle event, unsigned flags);

}  // namespace substitute
