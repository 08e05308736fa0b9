// A real driver does not survive a fork once it is initialised.
#include <pthread.h>

#include "driver/machine.h"

namespace substitute {
namespace {

// The lock is held across the fork, or the child might inherit it from a thread that it lacks.
[[gnu::constructor]] void watch_for_forks() {
  pthread_atfork([] { machine().mutex.lock(); }, [] { machine().mutex.unlock(); },
                 [] {
                   machine().forked = machine().initialized;
                   machine().mutex.unlock();
                 });
}

}  // namespace
}  // namespace substitute
