#include "platform/library.h"

namespace tensorlift {

const char* cuda_driver_name() {
  return "libcuda.so.1";
}

const char* vulkan_loader_name() {
  return "libvulkan.so.1";
}

const char* isal_library_name() {
  return "libisal.so.2";
}

const char* shared_runtime_name() {
  return "libstdc++.so.6";
}

}  // namespace tensorlift
