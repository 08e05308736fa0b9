#include "platform/process.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

namespace tensorlift {
namespace {

std::atomic<unsigned> forks = 0;
[[maybe_unused]] const int kCountsForks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

unsigned fork_depth() {
  return forks;
}

std::string environment_text(const char* variable) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the library never changes the environment.
  const char* text = std::getenv(variable);
  return text == nullptr ? "" : text;
}

bool stderr_is_terminal() {
  return isatty(STDERR_FILENO) != 0;
}

}  // namespace tensorlift
