#include "interruption.h"

#include <atomic>
#include <csignal>
#include <tuple>

#include "tensorlift/error.h"

namespace tensorlift::cli {
namespace {

std::atomic<int> noted_signal = 0;

void note_signal(int number) {
  noted_signal = number;
  std::ignore = std::signal(number, SIG_DFL);  // A second one does not wait.
}

// A signal that the program's parent has it ignore stays so.
void handle_signals(void (*handler)(int)) {
  for (const int number : {SIGINT, SIGTERM}) {
    if (std::signal(number, handler) == SIG_IGN) std::ignore = std::signal(number, SIG_IGN);
  }
}

}  // namespace

Interruption::Interruption() {
  handle_signals(note_signal);
}

Interruption::~Interruption() {
  handle_signals(SIG_DFL);
  if (noted_signal != 0) std::ignore = std::raise(noted_signal);
}

ProgressFn Interruption::cancelling(ProgressFn report) {
  return [report = std::move(report)](std::uint64_t done_bytes, std::uint64_t total_bytes) {
    if (noted_signal != 0) throw Error(ErrorKind::cancelled, "interrupted");
    if (report) report(done_bytes, total_bytes);
  };
}

}  // namespace tensorlift::cli
