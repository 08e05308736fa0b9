// Reads tensors that are just a run of the file's elements, one at a time, at the least cost a
// call.
#include "bindings.h"
#include "manifest/index.h"
#include "placement/layout.h"
#include "transfer/transfer.h"

namespace tensorlift::python {
namespace {

// A smaller read is over before anyone could press Ctrl-C.
constexpr std::uint64_t kWatchedBytes = std::uint64_t{1} << 20;

struct PlainBlock {
  Block block;
  Sizes shape;
};

class PlainReader {
 public:
  PlainReader(const OpenCheckpoint& checkpoint, const DTypeTraits* cast, std::uint64_t host_budget,
              bool verify)
      : manifest_(checkpoint.manifest),
        index_(*without_gil([this] { return &manifest_->index(); })),
        options_{.host_budget = host_budget, .verify = verify},
        cast_(from_record(cast)) {}

  // Nothing, if there is no such tensor of this simple kind.
  std::optional<PlainBlock> find(const nb::str& name) const {
    const auto found = index_.tensors.find(from_str(name));
    if (found == index_.tensors.end()) return std::nullopt;
    const Entry& entry = index_.entries[found->second];
    if (entry.dense == kNone || manifest_->tensors[entry.dense].node != entry.node) {
      return std::nullopt;
    }
    const auto block = block_of_plain_tensor(*manifest_, entry.dense, cast_);
    if (!block) return std::nullopt;
    return PlainBlock{*block, to_tuple(manifest_->shape(manifest_->tensors[entry.dense]))};
  }

  // `found` is a result of this reader's `find`. Returns whether a finite value became infinite.
  bool fill(const PlainBlock& found, Device* device, std::uint64_t handle) const {
    const Block* const block = &found.block;
    const Buffer buffer{handle, block->buffer_bytes(), nullptr};
    const TransferOptions options =
        block->size_bytes <= kWatchedBytes
            ? options_
            : transfer_options(options_.host_budget, options_.verify, nb::handle());
    OverflowLog overflows(*manifest_);
    without_gil([&] {
      naming_file(manifest_->name, [&] {
        transfer(*manifest_, {block, 1}, {&buffer, 1}, {&device, 1}, options, &overflows);
      });
    });
    return !overflows.empty();
  }

 private:
  std::shared_ptr<const Manifest> manifest_;
  const Index& index_;
  TransferOptions options_;
  std::optional<DType> cast_;
};

}  // namespace

void bind_plain_reader(nb::module_& module) {
  using Found = const PlainBlock&;
  nb::class_<PlainBlock>(module, "PlainBlock", "What to allocate for a tensor, after any cast.")
      .def_prop_ro(
          "dtype", [](Found self) { return to_record(self.block.dtype); }, nb::rv_policy::reference)
      .def_ro("shape", &PlainBlock::shape)
      .def_prop_ro("size_bytes", [](Found self) { return self.block.buffer_bytes(); });
  nb::class_<PlainReader>(module, "PlainReader")
      .def(nb::init<const OpenCheckpoint&, const DTypeTraits*, std::uint64_t, bool>(),
           "checkpoint"_a, "cast"_a.none(), "host_budget"_a, "verify"_a)
      .def("find", &PlainReader::find)
      .def("fill", &PlainReader::fill, "Returns whether a finite value became infinite.");
}

}  // namespace tensorlift::python
