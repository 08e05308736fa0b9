// Opening checkpoints from what Python has: paths, descriptors, bytes and file objects.
#include <nanobind/stl/filesystem.h>

#include <algorithm>
#include <cstring>

#include "bindings.h"
#include "formats/open.h"
#include "platform/path.h"
#include "source/spool.h"

namespace tensorlift::python {
namespace {

// Calls `read(offset, size)`, which returns exactly that many bytes. The checkpoint that holds
// this source is destroyed with the GIL held.
class CallbackSource final : public Source {
 public:
  CallbackSource(nb::object read, std::uint64_t size_bytes, std::string name)
      : Source(std::move(name)), read_(std::move(read)), size_bytes_(size_bytes) {}

  std::uint64_t size() const override { return size_bytes_; }

  bool is_sequential() const override { return true; }

  void read_at(std::uint64_t offset, std::span<std::byte> out) const override {
    constexpr std::size_t kStepBytes = std::size_t{64} << 10;  // Python allocates each piece.
    with_gil([&] {
      for (std::size_t done = 0; done < out.size(); done += kStepBytes) {
        const std::size_t wanted = std::min(kStepBytes, out.size() - done);
        const auto piece = nb::cast<nb::bytes>(read_(offset + done, wanted));
        if (piece.size() != wanted) {
          corrupt("truncated: the stream ends at byte {} of {}", offset + done + piece.size(),
                  size_bytes_);
        }
        std::memcpy(&out[done], piece.c_str(), wanted);
      }
    });
  }

 private:
  nb::object read_;
  std::uint64_t size_bytes_;
};

// `source` outlives the call, so that a failure cannot destroy it without the GIL.
OpenCheckpoint open_source(const std::shared_ptr<Source>& source, const OpenOptions& options) {
  return {without_gil([&] { return open_manifest(source, options); })};
}

OpenCheckpoint open_bytes(const nb::bytes& bytes, std::size_t start, const nb::str& name,
                          const OpenOptions& options) {
  const std::string_view all(bytes.c_str(), bytes.size());
  const auto source =
      open_memory(bytes_of(all.substr(std::min(start, all.size()))), from_str(name));
  const auto both = std::make_shared<std::pair<nb::bytes, std::shared_ptr<Source>>>(bytes, source);
  return open_source({both, source.get()}, options);
}

OpenCheckpoint open_reader(const Function<nb::bytes(std::uint64_t, std::size_t)>& read,
                           std::uint64_t size_bytes, const nb::str& name,
                           const OpenOptions& options) {
  return open_source(std::make_shared<CallbackSource>(read, size_bytes, from_str(name)), options);
}

OpenCheckpoint open_stream(const Function<nb::object(std::size_t)>& read, const nb::str& name,
                           const OpenOptions& options) {
  nb::bytes piece("");
  std::string_view rest;  // Of the piece: a stream may give more than it is asked for.
  const auto read_some = [&](std::span<std::byte> out) {
    if (rest.empty()) {
      with_gil([&] {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        const nb::object given = read(out.size());
        piece = given.is_none() ? nb::bytes("") : nb::bytes(given);
        rest = {piece.c_str(), piece.size()};
      });
    }
    const std::size_t count = std::min(out.size(), rest.size());
    std::memcpy(out.data(), rest.data(), count);
    rest.remove_prefix(count);
    return count;
  };
  const std::string label = from_str(name);
  return open_source(without_gil([&] { return spool(read_some, label); }), options);
}

bool names_pipe(const nb::str& path) {
  const std::string text = from_str(path);
  if (text.find('\0') != std::string::npos) throw nb::value_error("embedded null byte");
  return without_gil([&] { return is_pipe(path_from_text(text)); });
}

}  // namespace

void bind_sources(nb::module_& module) {
  nb::class_<OpenOptions>(module, "OpenOptions")
      .def(nb::init<bool, std::string, bool>(), "verify"_a, "variant"_a = "", "packed"_a = false)
      .def_ro("verify", &OpenOptions::verify)
      .def_ro("variant", &OpenOptions::variant)
      .def_ro("packed", &OpenOptions::packed);
  module.def(
      "open_path",
      [](const std::filesystem::path& path, const OpenOptions& options) {
        return OpenCheckpoint{without_gil([&] { return open_manifest(path, options); })};
      },
      "path"_a, "options"_a);
  module.def(
      "open_descriptor",
      [](int descriptor, std::uint64_t start, const nb::str& name, const OpenOptions& options) {
        return open_source(open_descriptor(descriptor, start, from_str(name)), options);
      },
      "descriptor"_a, "start"_a, "name"_a, "options"_a);
  module.def("open_bytes", &open_bytes, "data"_a, "start"_a, "name"_a, "options"_a);
  module.def("open_reader", &open_reader, "read"_a, "size_bytes"_a, "name"_a, "options"_a,
             "`read(offset, size)` returns exactly that many bytes.");
  module.def("open_stream", &open_stream, "read"_a, "name"_a, "options"_a,
             "Copies all that `read(size)` gives to a temporary file, and opens that.");
  module.def("is_pipe", &names_pipe, "path"_a);
  module.def("temporary_folder", &temporary_folder);
}

}  // namespace tensorlift::python
