// The test device's operators: the CPU's kernels, run on the device's memory where it lies.
//
// torch's own fallback copies each argument to the host. That would count a model's weights as host
// RAM, and lose the writes that a schema does not declare, such as batch norm's to its statistics.
// This is a header because torch's headers are slow to compile a second time.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/CPUFallback.h>

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

namespace operators {

using at::Tensor;

// `value`, with `change` applied to each tensor in it.
inline c10::IValue map_tensors(const c10::IValue& value, c10::function_ref<Tensor(Tensor)> change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  const auto list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

// The device of a call. As on a GPU, only scalars and the indices of `x[...]` may be on the CPU.
inline c10::Device common_device(c10::ArrayRef<c10::IValue> arguments, const char* complaint) {
  std::optional<c10::Device> common;
  for (const auto& argument : arguments) {
    const bool holds_indices = argument.isOptionalTensorList();
    map_tensors(argument, [&](Tensor tensor) {
      if (tensor.is_cpu() && (holds_indices || tensor.dim() == 0)) return tensor;
      TORCH_CHECK(tensor.device() == common.value_or(tensor.device()), complaint);
      common = tensor.device();
      return tensor;
    });
    if (argument.isDevice() && !common) common = argument.toDevice();
  }
  return common.value_or(c10::DeviceType::PrivateUse1);
}

inline bool returns_view(const c10::FunctionSchema& schema) {
  return std::any_of(schema.returns().begin(), schema.returns().end(), [](const auto& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  });
}

// `window` gives the elements of a tensor as a CPU tensor, without a copy.
inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                       Tensor (*window)(const Tensor&), const char* complaint) {
  const auto& schema = op.schema();
  const auto first = stack.size() - schema.arguments().size();
  const auto device = common_device(torch::jit::last(stack, schema.arguments().size()), complaint);
  if (returns_view(schema)) {
    at::native::cpu_fallback(op, &stack);  // It warns that the result is a copy.
    return;
  }

  std::vector<std::pair<Tensor, Tensor>> windows;
  for (auto i = first; i < stack.size(); ++i) {
    if (stack[i].isDevice()) stack[i] = c10::Device(at::kCPU);
    stack[i] = map_tensors(stack[i], [&](const Tensor& tensor) {
      return tensor.is_cpu() ? tensor : windows.emplace_back(tensor, window(tensor)).second;
    });
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);

  for (const auto& [tensor, host] : windows) {
    if (host.is_same_size(tensor) && host.data_ptr() == window(tensor).data_ptr() &&
        host.strides() == tensor.strides()) {
      continue;
    }
    tensor.resize_(host.sizes()).copy_(host.clone());  // An output that the kernel resized.
  }
  for (auto i = first; i < stack.size(); ++i) {
    stack[i] = map_tensors(stack[i], [&](const Tensor& result) {
      for (const auto& [tensor, host] : windows) {
        if (host.is_same(result)) return tensor;
      }
      return result.to(device);
    });
  }
}

// One step of an LSTM. The CPU has no such kernel, and torch asks every other device for it.
inline std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates,
                                                    const Tensor& hidden_gates, const Tensor& cell,
                                                    const std::optional<Tensor>& input_bias,
                                                    const std::optional<Tensor>& hidden_bias) {
  auto gates = input_gates.add(hidden_gates);
  for (const auto& bias : {input_bias, hidden_bias}) {
    if (bias && bias->defined()) gates.add_(*bias);
  }
  const auto gate = gates.chunk(4, 1);  // Input, forget, candidate and output.
  const auto next = gate[1].sigmoid().mul(cell).add(gate[0].sigmoid().mul(gate[2].tanh()));
  return {gate[3].sigmoid().mul(next.tanh()), next, gates};
}

}  // namespace operators
