// Hands loaded tensors to other libraries through DLPack. Include DLPack's own header to use them.
#pragma once

#include "tensorlift/checkpoint.h"

struct DLManagedTensor;
struct DLManagedTensorVersioned;

namespace tensorlift {

// Each shares the tensor's memory, and keeps it alive until the result's `deleter` is called. Each
// throws `unsupported` unless the tensor is on the CPU or on CUDA, in a dtype that DLPack has.
DLManagedTensorVersioned* to_dlpack(const Tensor& tensor);  // Version 1.1.
DLManagedTensor* to_unversioned_dlpack(const Tensor& tensor);

}  // namespace tensorlift
