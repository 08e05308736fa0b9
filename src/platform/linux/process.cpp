#include "platform/process.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <string>
#include <string_view>

namespace tensorlift {
namespace {

std::uint64_t status_bytes(std::string_view field) {
  std::ifstream status("/proc/self/status");
  std::uint64_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == field) status >> kib;
  }
  return kib << 10;
}

std::atomic<unsigned> forks = 0;
[[maybe_unused]] const int kCountsForks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

unsigned fork_depth() {
  return forks;
}

std::uint64_t peak_resident_bytes() {
  // Not getrusage: its peak includes the memory of the parent that forked this process.
  return status_bytes("VmHWM:");
}

std::uint64_t anonymous_resident_bytes() {
  return status_bytes("RssAnon:");
}

bool stderr_is_terminal() {
  return isatty(STDERR_FILENO) != 0;
}

}  // namespace tensorlift
