// The parts of the extension module, and what they share. The module only adapts: it parses
// nothing, and knows nothing of torch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "formats/manifest.h"
#include "gil.h"

namespace tensorlift::python {

namespace nb = nanobind;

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
void bind_moves(nb::module_& module);
void bind_plain_reader(nb::module_& module);
void bind_remote(nb::module_& module);
void bind_request(nb::module_& module);

// Takes over a new reference from the C API, or throws the error that the call left.
inline nb::object checked(PyObject* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal(object);
}

// Names in a file can be any bytes. These two keep them whole, as os.fsdecode does for paths.
inline nb::object to_str(std::string_view text) {
  return checked(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "surrogateescape"));
}

inline std::string from_str(nb::handle text) {
  Py_ssize_t size = 0;  // Most names are UTF-8 already, and need no second object.
  if (const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
    return {data, static_cast<std::size_t>(size)};
  }
  PyErr_Clear();
  const auto bytes = nb::borrow<nb::bytes>(
      checked(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape")));
  return {bytes.c_str(), bytes.size()};
}

inline nb::bytes to_bytes(std::string_view text) {
  return nb::bytes(text.data(), text.size());
}

inline nb::object to_tuple(std::span<const std::int64_t> values) {
  nb::object tuple = checked(PyTuple_New(static_cast<Py_ssize_t>(values.size())));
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
