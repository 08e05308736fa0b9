#include "platform/library.h"

#include <dlfcn.h>

#include "base/fail.h"

namespace tensorlift {

SharedLibrary::SharedLibrary(std::string name)
    : name_(std::move(name)), handle_(dlopen(name_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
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

const char* cuda_driver_name() {
  return "libcuda.so.1";
}

const char* vulkan_loader_name() {
  return "libvulkan.so.1";
}

const char* isal_library_name() {
  return "libisal.so.2";
}

}  // namespace tensorlift
