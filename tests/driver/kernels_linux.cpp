// Kernels. The substitute cannot run real ones, and refuses them. In their place
// python/tests/support/cuda_substitute computes on the CPU, and reaches the GPUs through these
// functions.
#include <cstring>

#include "driver/runtime.h"

namespace substitute {
namespace {

Result refuse_launch(const char* function) {
  return context_call(function, [](Machine&) -> Result {
    throw Misuse{kNotSupported, "this kernel is not emulated"};
  });
}

std::shared_ptr<std::byte> operand_at(Address address, std::size_t size_bytes) {
  const Heap& heap = machine().device;
  std::shared_ptr<std::byte> bytes =
      heap.at(address, size_bytes, "the range is outside device memory");
  require(heap.find(address, size_bytes)->second.gpu == current_gpu(), kInvalidValue,
          "the memory is on another GPU");
  return bytes;
}

}  // namespace

extern "C" {

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc calls these for `kernel<<<...>>>()`.
// Their arguments are of no use here.
unsigned __cudaPushCallConfiguration() {
  return 0;
}

Result __cudaPopCallConfiguration() {
  return kSuccess;
}

Result __cudaGetKernel() {
  return kSuccess;
}

Result __cudaLaunchKernel() {
  return refuse_launch(__func__);
}

// NOLINTEND(bugprone-reserved-identifier)
Result cudaLaunchKernel() {
  return refuse_launch(__func__);
}

Result cudaLaunchKernelExC() {
  return refuse_launch(__func__);
}

// Gives what a kernel on `stream` would read, by running that stream now.
Result substitute_kernel_read(void* to, Address from, std::size_t size, Handle stream) {
  return context_call(__func__, [&](Machine&) {
    run_until(end_of(own_stream(stream)));
    std::memcpy(to, operand_at(from, size).get(), size);
    return kSuccess;
  });
}

// Queues a write of the bytes that are at `from` now. With a mask, of those that it marks.
Result substitute_kernel_write(Address to, const std::byte* from, const bool* mask,
                               std::size_t size, Handle stream) {
  return context_call(__func__, [&](Machine&) {
    const std::shared_ptr<std::byte> target = operand_at(to, size);
    auto kernel = [target, bytes = std::vector(from, from + size),
                   marked = std::vector(mask, mask == nullptr ? mask : mask + size)] {
      if (marked.empty()) std::memcpy(target.get(), bytes.data(), bytes.size());
      for (std::size_t i = 0; i < marked.size(); ++i) {
        if (marked[i]) target.get()[i] = bytes[i];
      }
    };
    enqueue(*own_stream(stream), {.kernel = std::move(kernel)});
    return kSuccess;
  });
}

// Queues a kernel that does nothing, which keeps the stream busy until it is waited for.
Result substitute_kernel_sleep(Handle stream) {
  return context_call(__func__, [&](Machine&) {
    enqueue(*own_stream(stream), {});
    return kSuccess;
  });
}

// Queues a kernel whose assertion fails.
Result substitute_kernel_assert(Handle stream) {
  return context_call(__func__, [&](Machine&) {
    enqueue(*own_stream(stream), {.kernel = [] { machine().fault = kAssert; }});
    return kSuccess;
  });
}

}  // extern "C"
}  // namespace substitute
