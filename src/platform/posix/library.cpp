#include "platform/library.h"

#include <dlfcn.h>

#include "base/fail.h"

namespace tensorlift {

SharedLibrary::SharedLibrary(std::string name)
    : name_(std::move(name)), handle_(dlopen(name_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): The C libraries keep the message per thread.
  if (handle_ == nullptr) fail(ErrorKind::unavailable, "{}", dlerror());
}

void* SharedLibrary::find(const char* name) const {
  return dlsym(handle_, name);
}

void* SharedLibrary::symbol(const char* name) const {
  void* found = find(name);
  if (found == nullptr) fail(ErrorKind::unavailable, "{} is too old: it lacks {}", name_, name);
  return found;
}

}  // namespace tensorlift
