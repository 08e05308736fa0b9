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

// The same for a thread that Python ends in another library, as it does one that is allocating or
// freeing a tensor in torch. There the unwinding meets a destructor, which calls `std::terminate`.
// The thread that runs the interpreter's exit calls this, before that exit ends any other.
void trap_exit_in_other_libraries();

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
  struct Held {
    PyGILState_STATE state = trapping_exit([] { return PyGILState_Ensure(); });

    ~Held() { PyGILState_Release(state); }
  } const held;

  return trapping_exit(work);
}

}  // namespace tensorlift::python
