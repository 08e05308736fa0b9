#include "devices/cuda/driver.h"

#include <string>

#include "base/fail.h"
#include "platform/library.h"

namespace tensorlift::cuda {
namespace {

struct Loaded {
  Driver driver;
  std::string failure;
};

Loaded load() {
  Loaded loaded;
  Driver& table = loaded.driver;
  try {
    const SharedLibrary library(cuda_driver_name());
#define TENSORLIFT_LOOK_UP(name, exported, ...) \
  table.name = reinterpret_cast<decltype(table.name)>(library.symbol(#exported));
    TENSORLIFT_CUDA_FUNCTIONS(TENSORLIFT_LOOK_UP)
#undef TENSORLIFT_LOOK_UP
#define TENSORLIFT_LOOK_UP(name, exported, ...) \
  table.name = reinterpret_cast<decltype(table.name)>(library.find(#exported));
    TENSORLIFT_CUDA_NEWER_FUNCTIONS(TENSORLIFT_LOOK_UP)
#undef TENSORLIFT_LOOK_UP
  } catch (const Error& error) {
    loaded.failure = fmt::format("NVIDIA's driver did not load ({})", error.what());
    return loaded;
  }
  if (const Result result = table.init(0); result != kSuccess) {
    loaded.failure = fmt::format("NVIDIA's driver did not start ({})", table.describe(result));
  }
  return loaded;
}

}  // namespace

std::string_view Driver::describe(Result result) const {
  const char* name = nullptr;
  return error_name(result, &name) == kSuccess && name != nullptr ? name : "an unknown CUDA error";
}

const Driver& driver() {
  static const Loaded loaded = load();
  if (!loaded.failure.empty()) fail(ErrorKind::unavailable, "{}", loaded.failure);
  return loaded.driver;
}

}  // namespace tensorlift::cuda
