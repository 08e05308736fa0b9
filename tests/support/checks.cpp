#include "support/checks.h"

#include <algorithm>

namespace tensorlift::test {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

LoadOptions least_budget(const std::string& device) {
  return {.map_location = device, .transfer = {.host_budget = kMinHostBudget}};
}

LoadOptions on_threads(const std::string& device, unsigned threads) {
  return {.map_location = device,
          .transfer = {.host_budget = 900 * kKiB * threads, .threads = threads}};
}

std::string contents(Device& device, const Buffer& buffer) {
  std::string bytes(buffer.size_bytes, '\0');
  read_back(device, buffer, 0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::string contents(const Tensor& tensor) {
  return contents(*tensor.device, tensor.buffer);
}

Strings names_of(const Weights& weights) {
  Strings names;
  for (const Tensor& tensor : weights.tensors) names.push_back(tensor.info.name);
  return names;
}

Strings devices_of(const Weights& weights) {
  Strings devices;
  for (const Tensor& tensor : weights.tensors) {
    devices.push_back(tensor.device ? tensor.device->caps().name : "meta");
  }
  return devices;
}

AssertionResult same_bytes(const std::string& found, const std::string& expected) {
  if (found == expected) return AssertionSuccess();
  return AssertionFailure() << found.size() << " bytes differ from the " << expected.size()
                            << " expected, first at byte "
                            << std::ranges::mismatch(found, expected).in1 - found.begin();
}

AssertionResult holds(const Weights& weights, const Arrays& arrays) {
  if (weights.tensors.size() != arrays.size()) {
    return AssertionFailure() << weights.tensors.size() << " tensors, not " << arrays.size();
  }
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const TensorInfo& info = weights.tensors[i].info;
    const Array& array = arrays[i];
    if (info.name != array.name || info.dtype != array.dtype ||
        info.size_bytes != array.data.size()) {
      return AssertionFailure() << "in place of " << array.name << " is " << info.name << ", "
                                << info.size_bytes << " bytes of " << to_string(info.dtype);
    }
    AssertionResult same = same_bytes(contents(weights.tensors[i]), array.data);
    if (!same) return same << " of " << array.name;
  }
  return AssertionSuccess();
}

std::optional<Error> error_of(const std::function<void()>& action) {
  try {
    action();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  }
}

AssertionResult mentions(const std::string& text, const Strings& words) {
  for (const std::string& word : words) {
    if (text.find(word) == std::string::npos) {
      return AssertionFailure() << "[" << word << "] is not in: " << text;
    }
  }
  return AssertionSuccess();
}

AssertionResult is_error(const std::optional<Error>& error, ErrorKind kind, const Strings& words) {
  if (!error) return AssertionFailure() << "there was no error";
  const std::string message = error->what();
  if (error->kind() != kind) {
    return AssertionFailure() << "its kind is " << to_string(error->kind()) << ": " << message;
  }
  if (std::ranges::any_of(message, [](unsigned char c) { return c < ' '; })) {
    return AssertionFailure() << "it has control characters: " << testing::PrintToString(message);
  }
  return mentions(message, words);
}

AssertionResult names_a_tensor(const Error& error, const Arrays& arrays) {
  for (const Array& array : arrays) {
    if (mentions(error.what(), {array.name})) return AssertionSuccess();
  }
  return AssertionFailure() << "no tensor is named in: " << error.what();
}

}  // namespace tensorlift::test
