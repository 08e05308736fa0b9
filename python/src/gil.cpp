#include "gil.h"

#include <cstdlib>

#include "platform/library.h"
#include "tensorlift/error.h"

namespace tensorlift::python {
namespace {

// What is needed of a C++ runtime. A wheel for Linux has one of its own, and torch the system's.
struct Runtime {
  std::terminate_handler (*set_terminate)(std::terminate_handler);
  const void* (*current_exception)();  // Null if there is none.
  std::terminate_handler previous = nullptr;
};

template <int Number>
void trap_exit_in(const Runtime& given) {
  static const std::thread::id exiting = std::this_thread::get_id();
  static Runtime runtime = given;
  if (runtime.previous != nullptr) return;
  runtime.previous = runtime.set_terminate([] {
    const bool is_ended_by_python = Py_IsInitialized() == 0 &&
                                    runtime.current_exception() == nullptr &&
                                    std::this_thread::get_id() != exiting;
    if (is_ended_by_python) sleep_until_exit();
    if (runtime.previous != nullptr) runtime.previous();
    std::abort();
  });
}

}  // namespace

void trap_exit_in_other_libraries() {
  trap_exit_in<0>({[](std::terminate_handler handler) { return std::set_terminate(handler); },
                   []() -> const void* { return std::current_exception() ? "" : nullptr; }});
  if (shared_runtime_name() == nullptr) return;
  try {
    const SharedLibrary shared(shared_runtime_name());
    trap_exit_in<1>({
        reinterpret_cast<decltype(Runtime::set_terminate)>(
            shared.symbol("_ZSt13set_terminatePFvvE")),
        reinterpret_cast<decltype(Runtime::current_exception)>(
            shared.symbol("__cxa_current_exception_type")),
    });
  } catch (const Error&) {
    return;  // Then no library uses it.
  }
}

}  // namespace tensorlift::python
