// The parts of the extension module, and what they share. The module only adapts: it parses
// nothing, and knows nothing of torch. Its stub is generated from the types and the names here.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/dtype_traits.h"
#include "gil.h"
#include "manifest/manifest.h"

namespace tensorlift::python {

namespace nb = nanobind;
using nb::literals::operator""_a;

template <class Item>
using List = nb::typed<nb::list, Item>;
template <class Key, class Value>
using Dict = nb::typed<nb::dict, Key, Value>;
template <class Signature>
using Function = nb::typed<nb::callable, Signature>;
using Sizes = nb::typed<nb::tuple, std::int64_t, nb::ellipsis>;
using Progress = Function<nb::object(std::uint64_t)>;  // Takes the bytes done.

struct OpenCheckpoint {
  std::shared_ptr<const Manifest> manifest;
};

// Writable memory that Python sees through the buffer protocol, and may keep.
struct Memory {
  std::shared_ptr<std::byte> data;
  std::size_t size_bytes;
};

void bind_errors();
void bind_arrays(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_dtypes(nb::module_& module);
void bind_moves(nb::module_& module);
void bind_plain_reader(nb::module_& module);
void bind_remote(nb::module_& module);
void bind_request(nb::module_& module);
void bind_scratch(nb::module_& module);
void bind_sources(nb::module_& module);
void bind_state_dict(nb::module_& module);

// Takes over a new reference from the C API, or throws the error that the call left.
template <class Object = nb::object>
Object checked(PyObject* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal<Object>(object);
}

// Names in a file can be any bytes. These two keep them whole, as os.fsdecode does for paths.
inline nb::str to_str(std::string_view text) {
  return checked<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "surrogateescape"));
}

inline std::string from_str(nb::handle text) {
  Py_ssize_t size = 0;  // Most names are UTF-8 already, and need no second object.
  if (const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
    return {data, static_cast<std::size_t>(size)};
  }
  PyErr_Clear();
  const auto bytes =
      checked<nb::bytes>(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape"));
  return {bytes.c_str(), bytes.size()};
}

inline std::vector<std::string> from_strs(const List<nb::str>& texts) {
  std::vector<std::string> strings;
  for (const nb::handle text : texts) strings.push_back(from_str(text));
  return strings;
}

inline List<nb::str> to_strs(const std::vector<std::string>& strings) {
  List<nb::str> texts;
  for (const std::string& string : strings) texts.append(to_str(string));
  return texts;
}

// Python has one DType object for each dtype. Return it with `rv_policy::reference`.
inline const DTypeTraits* to_record(DType dtype) {
  return &traits(dtype);
}

inline std::optional<DType> from_record(const DTypeTraits* dtype) {
  return dtype == nullptr ? std::nullopt : std::optional(dtype->dtype);
}

inline nb::bytes to_bytes(std::string_view text) {
  return nb::bytes(text.data(), text.size());
}

inline Sizes to_tuple(std::span<const std::int64_t> values) {
  auto tuple = checked<Sizes>(PyTuple_New(static_cast<Py_ssize_t>(values.size())));
  Py_ssize_t position = 0;
  for (const std::int64_t value : values) {
    PyTuple_SetItem(tuple.ptr(), position++, nb::int_(value).release().ptr());
  }
  return tuple;
}

// Options that call `progress(done_bytes)`, if there is one, and let Ctrl-C cancel. They borrow it.
inline TransferOptions transfer_options(std::uint64_t host_budget, bool verify,
                                        nb::handle progress) {
  const auto report = [progress](std::uint64_t done_bytes, std::uint64_t /*total_bytes*/) {
    with_gil([&] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      if (progress.is_valid()) progress(done_bytes);
    });
  };
  return {.host_budget = host_budget, .verify = verify, .progress = report};
}

}  // namespace tensorlift::python
