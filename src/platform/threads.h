// What the system knows of the calling thread.
#pragma once

#include <array>
#include <cstdint>

namespace tensorlift {

// The CPUs that the calling thread may run on.
unsigned usable_cpus();

using CpuSet = std::array<std::uint64_t, 16>;

// What a new thread would inherit from the calling one, in the system's own terms.
struct ThreadSettings {
  CpuSet cpus{};
  std::array<std::uint64_t, 16> blocked_signals{};
};

ThreadSettings thread_settings();
void adopt_thread_settings(const ThreadSettings& settings);

// Has the system give this process's signals to its other threads.
void block_signals();

}  // namespace tensorlift
