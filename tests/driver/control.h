// Steers and observes the substitute CUDA driver.
//
// The substitute has two GPUs. It carries out a copy only when its stream is synchronised, which is
// the latest that a real driver may, so staging that is reused too early gives wrong data. Misuse
// is recorded and printed to stderr, including some that a real driver lets pass.
//
// Another process is steered by SUBSTITUTE_CUDA_MEMORY_BYTES, SUBSTITUTE_CUDA_FAIL_CALL and
// SUBSTITUTE_CUDA_PRINT_CALLS. It adds its misuses to the file that SUBSTITUTE_CUDA_MISUSE_LOG
// names.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "driver/api.h"

namespace substitute {

inline constexpr int kGpus = 2;

struct Settings {
  std::uint64_t memory_bytes = std::uint64_t{1} << 30;  // Of each GPU.
  // Counts from one. A release that fails still releases; a wait that fails loses its copies.
  std::uint64_t fail_call = 0;
  bool refuses_pinning = false;  // Allocating and registering pinned memory find none.
  bool refuses_batches = false;  // cuMemcpyBatchAsync is not supported, in either form.
  bool prints_calls = false;     // A line on stderr for each call of the driver, not the runtime.
};

struct Report {
  std::map<std::string, std::uint64_t> calls;  // By function.
  std::string failed_function;                 // Empty until `fail_call` is reached.
  std::vector<std::string> misuses;
  std::uint64_t peak_pinned_bytes = 0;
  std::uint64_t peak_device_bytes = 0;
  std::uint64_t lost_copies = 0;
  std::uint64_t pins = 0;  // Allocations and registrations.
  std::uint64_t pageable_copies = 0;
  // Made in a forked child of a process that had initialised the driver. Each of them failed.
  std::uint64_t calls_after_fork = 0;
};

// Starts a new report. Whatever is allocated stays so.
void reset(const Settings& settings = {});

Report report();

// Describes what is still held, such as "2 streams; 1 context retains; ". Empty if nothing is.
std::string held();

// The GPU whose memory holds `address`, or -1.
int gpu_of(Address address);

}  // namespace substitute
