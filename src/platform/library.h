// Libraries that are loaded at run time, and what this system calls them.
#pragma once

#include <string>

namespace tensorlift {

// A shared library, never unloaded: drivers keep threads of their own.
class SharedLibrary {
 public:
  // Throws `unavailable`, with the loader's reason.
  explicit SharedLibrary(std::string name);

  // Null if the library lacks it.
  void* find(const char* name) const;

  // Throws `unavailable` if the library lacks it.
  void* symbol(const char* name) const;

 private:
  std::string name_;
  void* handle_;
};

// The file name of NVIDIA's driver library.
const char* cuda_driver_name();

// That of the Vulkan loader.
const char* vulkan_loader_name();

// That of Intel's ISA-L, or null where the system's packages do not include it.
const char* isal_library_name();

// That of the C++ runtime that other libraries share, if this one may have a copy of its own; or
// null.
const char* shared_runtime_name();

}  // namespace tensorlift
