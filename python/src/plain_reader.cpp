// Reads tensors that are just a run of the file's elements, one at a time, at the least cost a
// call.
#include <nanobind/stl/optional.h>

#include "bindings.h"
#include "formats/index.h"
#include "placement/layout.h"
#include "transfer/transfer.h"

namespace tensorlift::python {
namespace {

// A smaller read is over before anyone could press Ctrl-C.
constexpr std::uint64_t kWatchedBytes = std::uint64_t{1} << 20;

class PlainReader {
 public:
  PlainReader(const OpenCheckpoint& checkpoint, std::optional<int> cast, std::uint64_t host_budget,
              bool verify)
      : manifest_(checkpoint.manifest),
        index_(*without_gil([this] { return &manifest_->index(); })),
        options_{.host_budget = host_budget, .verify = verify} {
    if (cast) cast_ = static_cast<DType>(*cast);
  }

  // (number, dtype, shape, size_bytes), or None if there is no such tensor of this simple kind.
  nb::object find(nb::handle name) const {
    const auto found = index_.tensors.find(from_str(name));
    if (found == index_.tensors.end()) return nb::none();
    const Entry& entry = index_.entries[found->second];
    if (entry.dense == kNone || manifest_->tensors[entry.dense].node != entry.node)
      return nb::none();
    const auto block = block_of_plain_tensor(*manifest_, entry.dense, cast_);
    if (!block) return nb::none();
    return nb::make_tuple(entry.dense, static_cast<int>(block->dtype),
                          to_tuple(manifest_->shape(manifest_->tensors[entry.dense])),
                          block->buffer_bytes());
  }

  void fill(std::uint32_t number, Device* device, std::uint64_t handle) const {
    const auto block = block_of_plain_tensor(*manifest_, number, cast_);
    if (!block) fail(ErrorKind::invalid_argument, "tensor {} is not plain", number);
    const Buffer buffer{handle, block->buffer_bytes(), nullptr};
    const TransferOptions options =
        block->size_bytes <= kWatchedBytes
            ? options_
            : transfer_options(options_.host_budget, options_.verify, nb::handle());
    without_gil([&] {
      naming_file(manifest_->name,
                  [&] { transfer(*manifest_, {&*block, 1}, {&buffer, 1}, {&device, 1}, options); });
    });
  }

 private:
  std::shared_ptr<const Manifest> manifest_;
  const Index& index_;
  TransferOptions options_;
  std::optional<DType> cast_;
};

}  // namespace

void bind_plain_reader(nb::module_& module) {
  nb::class_<PlainReader>(module, "PlainReader")
      .def(nb::init<const OpenCheckpoint&, std::optional<int>, std::uint64_t, bool>(),
           nb::arg("checkpoint"), nb::arg("cast").none(), nb::arg("host_budget"), nb::arg("verify"))
      .def("find", &PlainReader::find)
      .def("fill", &PlainReader::fill);
}

}  // namespace tensorlift::python
