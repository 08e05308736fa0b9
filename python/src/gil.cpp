#include "gil.h"

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <string_view>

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

// Python may end a thread in another library, as it does one that is allocating or freeing a tensor
// in torch. There the unwinding meets a destructor, which calls `std::terminate`. The thread that
// runs the interpreter's exit calls this, before that exit ends any other.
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

constexpr bool kEndsThreadsAbruptly = std::string_view(TENSORLIFT_PLATFORM) == "windows";

enum class Exit : std::uint8_t {
  not_begun,
  waiting,  // For the delays, and without the GIL.
  ending_threads,
};

std::atomic<std::thread::id> exiting_thread;
std::atomic<Exit> exit_state = Exit::not_begun;
std::atomic<int> delaying_threads = 0;
thread_local int delays_of_this_thread = 0;

// `atexit` drops its functions after it has called them all, just before Python ends other threads.
void wait_for_delays(void* /*unused*/) noexcept {
  using namespace std::chrono_literals;
  if (exiting_thread.load() != std::this_thread::get_id()) return;  // It is dropped uncalled.
  const auto deadline = std::chrono::steady_clock::now() + 2s;      // A callback may never return.
  for (exit_state = Exit::ending_threads;
       delaying_threads > 0 && std::chrono::steady_clock::now() < deadline;
       exit_state = Exit::ending_threads) {
    exit_state = Exit::waiting;
    without_gil([] { std::this_thread::sleep_for(1ms); });
  }
}

}  // namespace

ExitDelay::ExitDelay() {
  if (!kEndsThreadsAbruptly || delays_of_this_thread++ > 0) return;
  ++delaying_threads;
  const Exit state = exit_state;
  if (state == Exit::not_begun || exiting_thread.load() == std::this_thread::get_id()) return;
  if (state == Exit::waiting) {  // This thread may have the GIL, and must not sleep with it.
    PyGILState_Ensure();
    PyEval_SaveThread();
  }
  --delaying_threads;
  sleep_until_exit();
}

ExitDelay::~ExitDelay() {
  if (kEndsThreadsAbruptly && --delays_of_this_thread == 0) --delaying_threads;
}

void prepare_for_exit() {
  const auto at_exit = [](nanobind::handle /*last*/) {
    exiting_thread = std::this_thread::get_id();
    trap_exit_in_other_libraries();
  };
  const nanobind::object last =
      kEndsThreadsAbruptly ? nanobind::object(nanobind::capsule(&exiting_thread, wait_for_delays))
                           : nanobind::none();
  nanobind::module_::import_("atexit").attr("register")(
      nanobind::cpp_function(at_exit, nanobind::arg().none()), last);
}

}  // namespace tensorlift::python
