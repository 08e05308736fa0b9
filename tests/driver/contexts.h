// The calling thread's context, and what handles mean under it. The caller holds the machine's
// lock. A handle that is not valid throws Misuse.
#pragma once

#include "driver/machine.h"

namespace substitute {

// That of GPU 0. A primary context keeps its handle when it is reset.
inline constexpr Handle kFirstContext = 0x100;

// The last is the current one.
std::vector<Handle>& context_stack();

Handle current_context();

std::size_t checked_gpu(int device);

// The GPU of a context that is retained, though it may have been reset.
std::size_t retained_gpu(Handle context);

std::size_t current_gpu();

// Does nothing if the GPU has one.
void create_context(std::size_t gpu);

std::shared_ptr<Stream> stream_of(Handle handle);

Event& event_of(Handle handle);

}  // namespace substitute
