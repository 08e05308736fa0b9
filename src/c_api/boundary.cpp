#include "c_api/boundary.h"

#include <array>

namespace tensorlift::c {
namespace {

static_assert(static_cast<int>(ErrorKind::io) + 1 == TL_IO &&
              static_cast<int>(ErrorKind::cancelled) + 1 == TL_CANCELLED);

// Of fixed size, so that recording a failure cannot fail, and a thread's end runs no destructor.
thread_local std::array<char, 4096> last_error;

tl_status record(tl_status status, std::string_view message) noexcept {
  std::size_t size = std::min(message.size(), last_error.size() - 1);
  while (size < message.size() && (message[size] & 0xC0) == 0x80) --size;  // Whole characters.
  message.copy(last_error.data(), size);
  last_error[size] = '\0';
  return status;
}

}  // namespace

tl_status record_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(static_cast<tl_status>(error.kind()) + 1, error.what());
  } catch (const std::bad_alloc&) {
    return record(TL_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return record(TL_INTERNAL, error.what());
  } catch (...) {
    return record(TL_INTERNAL, "a callback threw an exception");
  }
}

void fail_with(tl_status status, const std::string& message) {
  const bool is_known = status >= TL_IO && status <= TL_CANCELLED;
  throw Error(is_known ? static_cast<ErrorKind>(status - 1) : ErrorKind::device, message);
}

}  // namespace tensorlift::c

uint32_t tl_api_version() {
  return TL_API_VERSION;
}

const char* tl_version() {
  return TENSORLIFT_VERSION;
}

const char* tl_last_error() {
  return tensorlift::c::last_error.data();
}
