// Threads that wait between transfers.
#pragma once

#include <functional>

namespace tensorlift {

// Runs `work` on a waiting thread, or on a new one, with the CPUs, signal mask and floating-point
// mode of the caller. Then it runs `done` there, when the thread can already be asked again.
// Neither may throw. Throws std::system_error if no thread can start.
void run_on_pool(std::function<void()> work, std::function<void()> done);

// Ends the threads that are waiting.
void stop_idle_threads();

}  // namespace tensorlift
