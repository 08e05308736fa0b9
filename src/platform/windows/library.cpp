#include "platform/library.h"

#include "base/fail.h"
#include "platform/windows/win32.h"

namespace tensorlift {

// The program's folder and System32 are searched. The working folder, which may have come with a
// downloaded model, is not.
SharedLibrary::SharedLibrary(std::string name)
    : name_(std::move(name)),
      handle_(LoadLibraryExW(to_wide(name_).c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS)) {
  if (handle_ == nullptr) {
    fail(ErrorKind::unavailable, "{}: {}", name_, windows_message(GetLastError()));
  }
}

void* SharedLibrary::find(const char* name) const {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(handle_), name));
}

void* SharedLibrary::symbol(const char* name) const {
  void* found = find(name);
  if (found == nullptr) fail(ErrorKind::unavailable, "{} is too old: it lacks {}", name_, name);
  return found;
}

const char* cuda_driver_name() {
  return "nvcuda.dll";
}

const char* vulkan_loader_name() {
  return "vulkan-1.dll";
}

const char* isal_library_name() {
  return nullptr;
}

const char* shared_runtime_name() {
  return nullptr;
}

}  // namespace tensorlift
