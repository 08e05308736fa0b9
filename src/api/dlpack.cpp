#include "tensorlift/dlpack.h"

#include "api/dlpack_abi.h"
#include "base/fail.h"
#include "devices/device_name.h"

namespace tensorlift {

dlpack::Place dlpack::place_of(const Tensor& tensor) {
  const std::string name = tensor.device ? tensor.device->caps().name : "meta";
  const auto parsed = parse_device_name(name);
  if (!parsed || (parsed->type != "cpu" && parsed->type != "cuda")) {
    fail(ErrorKind::unsupported, "DLPack export is for the CPU and CUDA, not {}", quote(name));
  }
  return {parsed->type == "cpu" ? 1 : 2, parsed->index.value_or(0)};
}

dlpack::Element dlpack::element_of(DType dtype) {
  const auto coded = [dtype](std::uint8_t code) {
    return Element{code, static_cast<std::uint8_t>(8 * element_bytes(dtype)), 1};
  };
  using enum DType;
  if (dtype >= int64 && dtype <= int8) return coded(0);
  if (dtype >= uint64 && dtype <= uint8) return coded(1);
  if (dtype <= float16) return coded(2);
  if (dtype >= complex128 && dtype <= complex32) return coded(5);
  switch (dtype) {
    case bfloat16: return coded(4);
    case boolean: return coded(6);
    case float8_e4m3fn: return coded(10);
    case float8_e4m3fnuz: return coded(11);
    case float8_e5m2: return coded(12);
    case float8_e5m2fnuz: return coded(13);
    case float8_e8m0fnu: return coded(14);
    case float4_e2m1fn_x2: return {17, 4, 2};
    default: fail(ErrorKind::unsupported, "DLPack has no {}", to_string(dtype));
  }
}

namespace {

template <class Managed>
Managed* export_as(const Tensor& source) {
  struct Export {
    Managed managed;
    Tensor tensor;
  };

  auto held = std::make_unique<Export>(Export{{}, source});
  TensorInfo& info = held->tensor.info;
  try {
    if (info.is_lazy) fail(ErrorKind::unsupported, "torch has yet to conjugate or negate it");
    // The address includes the offset, because several consumers ignore DLPack's field for it.
    const std::uint64_t address = source.buffer.handle + (info.offset * element_bytes(info.dtype));
    held->managed.view = {reinterpret_cast<void*>(address),
                          dlpack::place_of(source),
                          static_cast<std::int32_t>(info.shape.size()),
                          dlpack::element_of(info.dtype),
                          info.shape.data(),
                          info.strides.data(),
                          0};
  } catch (const Error& error) {
    throw error.about("tensor " + quote(info.name));
  }
  held->managed.owner = held.get();
  held->managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->owner); };
  return &held.release()->managed;
}

}  // namespace

DLManagedTensorVersioned* to_dlpack(const Tensor& tensor) {
  return reinterpret_cast<DLManagedTensorVersioned*>(export_as<dlpack::Versioned>(tensor));
}

DLManagedTensor* to_unversioned_dlpack(const Tensor& tensor) {
  return reinterpret_cast<DLManagedTensor*>(export_as<dlpack::Unversioned>(tensor));
}

}  // namespace tensorlift
