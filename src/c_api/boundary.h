// What every function of the C interface does at its edge: check arguments, and stop exceptions.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>

#include "base/fail.h"
#include "tensorlift/c_api.h"
#include "tensorlift/tensorlift.h"

struct tl_device {
  std::shared_ptr<tensorlift::Device> device;
};

namespace tensorlift::c {

tl_status record_current_exception() noexcept;

// Runs `work`, and turns what it throws into a status and the thread's last error.
template <class Work>
tl_status guard(const Work& work) noexcept {
  try {
    work();
    return TL_OK;
  } catch (...) {
    return record_current_exception();
  }
}

// Throws the Error that a callback's failure stands for.
[[noreturn]] void fail_with(tl_status status, const std::string& message);

template <class Pointer>
Pointer required(Pointer pointer, std::string_view name) {
  if (pointer == nullptr) fail(ErrorKind::invalid_argument, "{} is NULL", name);
  return pointer;
}

// Stores what `make` returns in `*result`, or NULL if it throws.
template <class Result, class Make>
tl_status produce(Result** result, const Make& make) noexcept {
  return guard([&] {
    *required(result, "the pointer for the result") = nullptr;
    *result = make();
  });
}

// The caller's struct, which an older header makes shorter and a newer one longer.
template <class Struct>
Struct read_sized(const Struct& given, std::string_view name) {
  const std::size_t size = given.struct_size;
  if (size < 2 * sizeof(std::size_t) || size > 4096) {
    fail(ErrorKind::invalid_argument, "set {}.struct_size to sizeof({})", name, name);
  }
  const std::span bytes(reinterpret_cast<const char*>(&given), size);
  const std::size_t known = std::min(size, sizeof(Struct));
  if (std::ranges::any_of(bytes.subspan(known), [](char byte) { return byte != 0; })) {
    fail(ErrorKind::unsupported, "{} sets fields that version {} of the interface lacks", name,
         TL_API_VERSION);
  }
  Struct copy{};
  std::memcpy(&copy, bytes.data(), known);
  return copy;
}

inline tl_buffer to_c(const Buffer& buffer) {
  return {buffer.handle, buffer.offset_bytes, buffer.size_bytes};
}

inline Buffer borrow(const tl_buffer& buffer) {
  return {buffer.handle, buffer.size_bytes, nullptr, buffer.offset_bytes};
}

}  // namespace tensorlift::c
