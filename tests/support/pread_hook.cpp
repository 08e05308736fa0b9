#include "support/pread_hook.h"

#include <fcntl.h>

#include <cerrno>

namespace {

std::function<ssize_t(tensorlift::test::PreadCall)> pread_answer;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names.
extern "C" ssize_t __real_pread(int descriptor, void* out, std::size_t size_bytes, off_t offset);

extern "C" ssize_t __wrap_pread(int descriptor, void* out, std::size_t size_bytes, off_t offset) {
  const tensorlift::test::PreadCall call{descriptor, out, size_bytes, offset};
  return pread_answer ? pread_answer(call) : call.run();
}

// NOLINTEND(bugprone-reserved-identifier)

namespace tensorlift::test {

bool PreadCall::is_direct() const {
  return (fcntl(descriptor, F_GETFL) & O_DIRECT) != 0;
}

ssize_t PreadCall::run() const {
  return __real_pread(descriptor, out, size_bytes, offset);
}

ssize_t PreadCall::fail(int code) {
  errno = code;
  return -1;
}

PreadHook::PreadHook(std::function<ssize_t(PreadCall)> answer) {
  pread_answer = std::move(answer);
}

PreadHook::~PreadHook() {
  pread_answer = nullptr;
}

}  // namespace tensorlift::test
