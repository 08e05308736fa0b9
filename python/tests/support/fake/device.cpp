// A PrivateUse1 device for the tests, with two indices. Python steers it through `fake_panel`.
//
// Its memory is shared mappings, which the kernel counts as RssShmem, so RssAnon measures the host
// alone. It is as strict as hardware: views are bounds-checked, and the operators, which are in
// operators.h, refuse a mix of devices.
#include <ATen/EmptyTensor.h>
#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/unfold_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/strides.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <limits>
#include <mutex>

#include "operators.h"

enum class Views : std::int64_t { alias, copy, none };  // NOLINT(performance-enum-size): for ctypes

// Mirrored, field for field, by Panel in __init__.py.
struct Panel {
  std::int64_t has_storage = 1;
  Views views = Views::alias;
  std::int64_t is_directml = 0;
  std::int64_t capacity_bytes = std::numeric_limits<std::int64_t>::max();
  std::int64_t failing_copy = 0;  // The copy that makes `copies` equal to this throws.
  std::int64_t copies = 0;
  std::int64_t uploaded_bytes = 0;
  std::int64_t live_bytes = 0;
  std::int64_t peak_bytes = 0;
  // What DirectML would hold in host RAM: all that was uploaded since the last download.
  std::int64_t queued_bytes = 0;
  std::int64_t peak_queued_bytes = 0;
  std::int64_t is_foreign = 0;  // Its errors are not in UTF-8, as on a French Windows.
};

extern "C" {
Panel fake_panel;
}

namespace {

using at::Tensor;
using c10::IntArrayRef;
using std::optional;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex kDeviceCount = 2;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

const char* foreign_words() {
  return fake_panel.is_foreign != 0 ? " (p\351riph\351rique)" : "";
}

std::mutex panel_mutex;
thread_local c10::DeviceIndex current_index = 0;

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }

  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }

  c10::Device getDevice() const override { return {kType, current_index}; }

  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < kDeviceCount, "invalid device ordinal");
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const auto previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }

  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }

  // These two override only in newer releases of torch.
  bool isBuilt() const { return true; }  // NOLINT

  bool isAvailable() const { return true; }  // NOLINT
};

// An allocation starts one page into its mapping, and that page holds its size.
class Heap final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    reserve(static_cast<std::int64_t>(size));
    void* base =
        mmap(nullptr, kPage + size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    TORCH_CHECK(base != MAP_FAILED, "the test device could not map its memory");
    *static_cast<std::size_t*>(base) = size;
    return {static_cast<char*>(base) + kPage, base, &release, {kType, current_index}};
  }

  void copy_data(void* to, const void* from, std::size_t size) const override {
    std::memcpy(to, from, size);
  }

 private:
  static constexpr std::size_t kPage = 4096;

  static void reserve(std::int64_t size) {
    const std::lock_guard lock(panel_mutex);
    const bool fits = size <= fake_panel.capacity_bytes - fake_panel.live_bytes;
    // DirectML raises a plain RuntimeError, whose text does not say "out of memory".
    TORCH_CHECK(fits || !fake_panel.is_directml, "Could not allocate tensor with ", size,
                " bytes. There is not enough GPU video memory available!", foreign_words());
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "out of memory: tried to allocate ", size, " bytes");
    fake_panel.live_bytes += size;
    fake_panel.peak_bytes = std::max(fake_panel.peak_bytes, fake_panel.live_bytes);
  }

  static void release(void* base) {
    const auto size = *static_cast<std::size_t*>(base);
    munmap(base, kPage + size);
    const std::lock_guard lock(panel_mutex);
    fake_panel.live_bytes -= static_cast<std::int64_t>(size);
  }
};

Heap heap;

// A tensor that keeps its memory to itself: to torch, it has no storage and no address.
class Sealed final : public c10::TensorImpl {
 public:
  Sealed(c10::Storage bytes, caffe2::TypeMeta dtype)
      : TensorImpl(kKeys, dtype, bytes.device()), memory(std::move(bytes)) {
    set_storage_access_should_throw();
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool resizable) const override {
    auto twin = c10::make_intrusive<Sealed>(memory, dtype());
    copy_tensor_metadata(this, twin.get(), version, resizable);
    return twin;
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool resizable) const override {
    return shallow_copy_and_detach(version, resizable);
  }

  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& other) override {
    memory = dynamic_cast<const Sealed&>(*other).memory;
    TensorImpl::shallow_copy_from(other);
  }

  void release_resources() override {
    TensorImpl::release_resources();
    memory = {};
  }

  c10::Storage memory;
};

Sealed& sealed(const Tensor& tensor) {
  return dynamic_cast<Sealed&>(*tensor.unsafeGetTensorImpl());
}

const c10::Storage& memory_of(const Tensor& tensor) {
  return fake_panel.has_storage ? tensor.storage() : sealed(tensor).memory;
}

c10::Storage new_memory(std::size_t size, c10::Device device) {
  const c10::DeviceGuard guard(device);
  return {c10::Storage::use_byte_size_t{}, static_cast<std::int64_t>(size), &heap, true};
}

// Points `tensor` at a part of `memory`.
void bind(const Tensor& tensor, c10::Storage memory, IntArrayRef sizes, IntArrayRef strides,
          std::int64_t offset) {
  const auto end = at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), offset);
  TORCH_CHECK(end <= memory.nbytes(), "a view ends at byte ", end, " of ", memory.nbytes());
  TORCH_CHECK(memory.device() == tensor.device(), "a tensor on ", tensor.device(),
              " cannot use a storage on ", memory.device());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(sizes, strides, offset);
  if (fake_panel.has_storage) {
    impl->set_storage_keep_dtype(std::move(memory));
  } else {
    sealed(tensor).memory = std::move(memory);
  }
}

Tensor tensor_over(const c10::Storage& memory, caffe2::TypeMeta dtype, IntArrayRef sizes,
                   IntArrayRef strides, std::int64_t offset) {
  auto tensor = fake_panel.has_storage
                    ? at::detail::make_tensor<c10::TensorImpl>(c10::Storage(memory), kKeys, dtype)
                    : at::detail::make_tensor<Sealed>(memory, dtype);
  bind(tensor, memory, sizes, strides, offset);
  return tensor;
}

char* first_byte(const Tensor& tensor, std::int64_t offset) {
  return static_cast<char*>(memory_of(tensor).mutable_data()) + offset * tensor.element_size();
}

// The same elements, as a CPU tensor. If it is made to grow, it moves to the host's memory.
Tensor window(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const auto size =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  c10::Storage bytes(c10::Storage::use_byte_size_t{}, static_cast<std::int64_t>(size),
                     {first_byte(tensor, tensor.storage_offset()), at::kCPU},
                     c10::GetAllocator(at::kCPU), true);
  auto result = at::detail::make_tensor<c10::TensorImpl>(
      std::move(bytes), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

void abort_if_directml_lacks(at::ScalarType type) {
  if (fake_panel.is_directml &&
      (type == at::kBFloat16 || c10::isComplexType(type) || c10::isFloat8Type(type))) {
    std::cerr << "Invalid or unsupported data type " << type << '\n';
    std::abort();
  }
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device> device, optional<bool>) {
  auto type = c10::scalarTypeToTypeMeta(c10::dtype_or_default(dtype));
  abort_if_directml_lacks(type.toScalarType());
  const auto size = at::detail::computeStorageNbytes(sizes, strides, type.itemsize());
  return tensor_over(new_memory(size, device.value_or(kType)), type, sizes, strides, 0);
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout> layout,
             optional<at::Device> device, optional<bool> pin, optional<at::MemoryFormat> format) {
  auto tensor = empty_strided(sizes, c10::contiguous_strides(sizes), dtype, layout, device, pin);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

// Operators resize only their outputs, so the contents need not survive.
const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (tensor.sizes() != sizes) {
    const auto size = at::detail::computeStorageNbytesContiguous(sizes, tensor.itemsize());
    bind(tensor, new_memory(size, tensor.device()), sizes, c10::contiguous_strides(sizes), 0);
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature.
}

Tensor copy(const Tensor& from, const Tensor& to, bool /*non_blocking*/) {
  abort_if_directml_lacks(from.scalar_type());
  {
    const std::lock_guard lock(panel_mutex);
    TORCH_CHECK(++fake_panel.copies != fake_panel.failing_copy, "the device was unplugged",
                foreign_words());
    const std::int64_t uploaded = from.is_cpu() ? to.numel() * to.element_size() : 0;
    fake_panel.uploaded_bytes += uploaded;
    fake_panel.queued_bytes = to.is_cpu() ? 0 : fake_panel.queued_bytes + uploaded;
    fake_panel.peak_queued_bytes = std::max(fake_panel.peak_queued_bytes, fake_panel.queued_bytes);
  }
  const bool between_adapters = !from.is_cpu() && !to.is_cpu() && from.device() != to.device();
  if (fake_panel.is_directml && between_adapters) {
    window(to).zero_();
  } else {
    window(to).copy_(window(from));
  }
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  return copy(from, resize(to, from.sizes(), std::nullopt), false);
}

Tensor as_strided(const Tensor& base, IntArrayRef sizes, IntArrayRef strides,
                  optional<std::int64_t> offset) {
  TORCH_CHECK_NOT_IMPLEMENTED(fake_panel.views != Views::none, "this device has no views",
                              foreign_words());
  const c10::InferenceMode mode(base.is_inference());  // A view is of the same sort as its base.
  const auto start = offset.value_or(base.storage_offset());
  auto view = tensor_over(memory_of(base), base.dtype(), sizes, strides, start);
  if (fake_panel.views == Views::copy) {
    const auto size = at::detail::computeStorageNbytes(sizes, strides, base.itemsize());
    bind(view, new_memory(size, base.device()), sizes, strides, 0);
    std::memcpy(first_byte(view, 0), first_byte(base, start), size);
  }
  return view;
}

Tensor restride(const Tensor& base, IntArrayRef sizes, IntArrayRef strides) {
  return as_strided(base, sizes, strides, std::nullopt);
}

Tensor view(const Tensor& base, IntArrayRef shape) {
  const auto sizes = at::infer_size(shape, base.numel());
  const auto strides = at::detail::computeStride(base.sizes(), base.strides(), IntArrayRef(sizes));
  TORCH_CHECK(strides.has_value(), "these strides cannot be viewed as ", shape);
  return restride(base, sizes, *strides);
}

Tensor alias(const Tensor& base) {
  return restride(base, base.sizes(), base.strides());
}

const Tensor& as_strided_in_place(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides,
                                  optional<std::int64_t> offset) {
  bind(tensor, memory_of(tensor), sizes, strides, offset.value_or(tensor.storage_offset()));
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature.
}

Tensor& set_strided(Tensor& tensor, c10::Storage storage, std::int64_t offset, IntArrayRef sizes,
                    IntArrayRef strides) {
  TORCH_CHECK_NOT_IMPLEMENTED(fake_panel.has_storage, "this device has no storages");
  const auto packed = c10::contiguous_strides(sizes);
  bind(tensor, std::move(storage), sizes, strides.empty() ? IntArrayRef(packed) : strides, offset);
  return tensor;
}

Tensor& set_whole(Tensor& tensor, c10::Storage storage) {
  const auto count = static_cast<std::int64_t>(storage.nbytes() / tensor.itemsize());
  return set_strided(tensor, std::move(storage), 0, {count}, {1});
}

// A GPU also counts integers, which the CPU refuses.
Tensor histogram(const Tensor& values, std::int64_t bins, const at::Scalar& min,
                 const at::Scalar& max) {
  const auto host = values.is_floating_point() ? window(values) : window(values).to(at::kDouble);
  return host.histc(bins, min, max).to(values.options());
}

void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  operators::run_on_cpu(op, *stack, window,
                        fake_panel.is_directml ? "unbox expects Dml at::Tensor as inputs"
                                               : "Expected all tensors to be on the same device");
}

}  // namespace

// Call once, after setting the kind in `fake_panel`.
extern "C" void fake_plug_in() {
  static const c10::impl::DeviceGuardImplRegistrar guard(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  if (fake_panel.has_storage) c10::SetAllocator(kType, &heap);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("as_strided", as_strided);
  library.impl("_reshape_alias", restride);
  library.impl("view", view);
  library.impl("_unsafe_view", view);
  library.impl("alias", alias);
  library.impl("as_strided_", as_strided_in_place);
  library.impl("unfold", at::native::unfold);
  library.impl("set_.source_Storage_storage_offset", set_strided);
  library.impl("set_.source_Storage", set_whole);
  library.impl("histc", histogram);
  library.impl("_thnn_fused_lstm_cell", operators::lstm_cell);
  // torch has a default for each of these, which throws or rounds otherwise than the CPU does.
  for (const char* name : {"_convolution", "_grouped_mm", "convolution_backward",
                           "native_group_norm", "native_layer_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<compute>());
  }
}

// `copy` honours these bits itself. torch would resolve them with another copy, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

// torch 2.4 has no default for this key, so an operator from outside torch would not get past it.
TORCH_LIBRARY_IMPL(torchvision, AutogradPrivateUse1, library) {
  library.impl("nms", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<compute>());
}
