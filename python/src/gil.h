// Letting go of the GIL, and taking it, in a way that survives the interpreter's exit.
//
// Before 3.14, Python ends a daemon thread that wants the GIL during exit by unwinding its stack,
// which aborts the process at the first destructor or `catch` in the way. Such a thread sleeps here
// instead until the process is gone, as it does in later Pythons.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <exception>
#include <thread>
#include <type_traits>

namespace tensorlift::python {

[[noreturn]] inline void sleep_until_exit() {
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

// Windows ends such a thread without unwinding, and frees its stack, which the workers of its load
// are still using. So there a thread must not want the GIL once Python has begun to end threads.
// While one of these lives, it may: the exit waits a moment for it. Later, the constructor sleeps.
class ExitDelay {
 public:
  ExitDelay();
  ExitDelay(const ExitDelay&) = delete;
  ExitDelay& operator=(const ExitDelay&) = delete;
  ~ExitDelay();
};

// Registers what the interpreter's exit must do for this file.
void prepare_for_exit();

class ExitTrap {
 public:
  ExitTrap() = default;
  ExitTrap(const ExitTrap&) = delete;
  ExitTrap& operator=(const ExitTrap&) = delete;

  // Only the end of a thread leaves a scope with neither a return nor an exception.
  ~ExitTrap() {
    if (!has_returned && std::uncaught_exceptions() == exceptions_) sleep_until_exit();
  }

  bool has_returned = false;

 private:
  int exceptions_ = std::uncaught_exceptions();
};

// Runs `work`, which may wait for the GIL. Inlined into a destructor, it could lose its trap.
template <class Work>
NB_NOINLINE auto trapping_exit(const Work& work) {
  ExitTrap trap;
  if constexpr (std::is_void_v<decltype(work())>) {
    work();
    trap.has_returned = true;
  } else {
    auto result = work();
    trap.has_returned = true;
    return result;
  }
}

template <class Work>
auto without_gil(const Work& work) {
  struct Released {
    PyThreadState* state = PyEval_SaveThread();

    ~Released() {
      trapping_exit([this] { PyEval_RestoreThread(state); });
    }
  } const released;

  return work();
}

template <class Work>
auto with_gil(const Work& work) {
  const ExitDelay delay;

  struct Held {
    PyGILState_STATE state = trapping_exit([] { return PyGILState_Ensure(); });

    ~Held() { PyGILState_Release(state); }
  } const held;

  return trapping_exit(work);
}

}  // namespace tensorlift::python
