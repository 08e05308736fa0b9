// The stages of a request that deal in blocks: laying them out, mapping them, filling them.
#include <array>
#include <unordered_map>

#include "manifest/index.h"
#include "request.h"
#include "transfer/transfer.h"

namespace tensorlift::python {
namespace {

// What to allocate for a block.
struct BlockSpec {
  DType dtype;
  std::uint64_t size_bytes;
  std::uint64_t file_bytes;
  std::optional<Sizes> shape{};
  std::optional<Sizes> strides{};
};

// Blocks, and the buffers on one device that they are for.
struct Batch {
  Ids blocks;
  std::shared_ptr<Device> device;
  std::vector<std::uint64_t> handles;
};

struct MappedBlock {
  nb::object memory;
  std::uint64_t offset;
};

// Where a reference to a storage lies in its block.
struct BlockPart {
  std::uint32_t block;
  DType saved;
  DType declared;
  std::int64_t start_bytes;
  std::uint64_t size_bytes;
};

// The arguments of the engine.
struct TransferList {
  std::vector<Block> blocks;
  std::vector<Buffer> buffers;
  std::vector<Device*> devices;

  void add(const Request& request, const Batch& batch, bool verify) {
    if (devices.empty()) {
      blocks.reserve(batch.blocks.size());
      buffers.reserve(batch.blocks.size());
    }
    for (std::size_t i = 0; i < batch.blocks.size(); ++i) {
      Block block = request.layout.blocks.at(batch.blocks[i]);
      if (!batch.device && !(verify && request.manifest->storages[block.storage].extent.crc)) {
        continue;
      }
      block.device = static_cast<std::uint32_t>(devices.size());
      blocks.push_back(block);
      buffers.push_back({batch.device ? batch.handles.at(i) : 0, block.buffer_bytes(), nullptr});
    }
    devices.push_back(batch.device.get());
  }
};

BlockSpec spec_of(const Manifest& manifest, const Block& block) {
  BlockSpec spec{block.dtype, block.buffer_bytes(), block.size_bytes};
  if (block.sole_tensor != kNone) {
    const Dense& dense = manifest.tensors[block.sole_tensor];
    spec.shape = to_tuple(manifest.shape(dense));
    if (!is_contiguous(manifest.shape(dense), manifest.strides(dense))) {
      spec.strides = to_tuple(manifest.strides(dense));
    }
  }
  return spec;
}

List<BlockSpec> lay_out_blocks(Request& request, const DTypeTraits* cast, bool unshared,
                               const std::vector<DeviceTraits>& traits, bool casts_all) {
  const Manifest& manifest = *request.manifest;
  const LayoutOptions options{
      .cast = from_record(cast), .unshared = unshared, .traits = traits, .casts_all = casts_all};
  request.layout = stage(manifest, [&] {
    return lay_out(manifest, request.selection, request.destinations, options);
  });
  List<BlockSpec> specs;
  std::unordered_map<std::string, nb::object> known;
  std::string key;
  for (const Block& block : request.layout.blocks) {
    const auto append = [&](const auto& values) {
      key.append(reinterpret_cast<const char*>(values.data()), std::span(values).size_bytes());
    };
    key.clear();
    append(std::array<std::uint64_t, 4>{static_cast<std::uint64_t>(block.dtype),
                                        block.buffer_bytes(), block.size_bytes,
                                        block.sole_tensor == kNone ? 0U : 1U});
    if (block.sole_tensor != kNone) {
      append(manifest.shape(manifest.tensors[block.sole_tensor]));
      append(manifest.strides(manifest.tensors[block.sole_tensor]));
    }
    nb::object& spec = known[key];
    if (!spec.is_valid()) spec = nb::cast(spec_of(manifest, block));
    specs.append(spec);
  }
  return specs;
}

Ids block_destinations(const Request& request) {
  Ids destinations;
  for (const Block& block : request.layout.blocks) destinations.push_back(block.device);
  return destinations;
}

std::uint64_t file_bytes(const Request& request) {
  std::uint64_t total = 0;
  for (const Block& block : request.layout.blocks) total += block.size_bytes;
  return total;
}

std::uint64_t fill_blocks(Request& request, const List<Batch>& batches, std::uint64_t host_budget,
                          bool verify, const Progress& progress) {
  TransferList list;
  for (const nb::handle batch : batches) list.add(request, nb::cast<const Batch&>(batch), verify);
  const TransferOptions options = transfer_options(host_budget, verify, progress);
  OverflowLog overflows(*request.manifest);
  const std::uint64_t read_bytes = stage(*request.manifest, [&] {
    return transfer(*request.manifest, list.blocks, list.buffers, list.devices, options, &overflows)
        .read_bytes;
  });
  for (std::string& name : overflows.names(request.selection, request.layout))
    request.overflowed.push_back(std::move(name));
  return read_bytes;
}

List<nb::str> wrapper_devices(const Request& request) {
  List<nb::str> devices;
  for (const std::uint32_t id : request.destinations.of_wrapper)
    devices.append(to_str(id == kNone ? "" : request.destinations.devices[id]));
  return devices;
}

Ids find_different(const Request& request, const Batch& batch, std::uint64_t host_budget,
                   bool verify, const Progress& progress) {
  if (!batch.device) fail(ErrorKind::invalid_argument, "there is no device to compare with");
  TransferList list;
  list.add(request, batch, verify);
  const TransferOptions options = transfer_options(host_budget, verify, progress);
  const std::vector<bool> differs = stage(*request.manifest, [&] {
    return find_differences(*request.manifest, list.blocks, list.buffers, list.devices, options);
  });
  Ids different;
  for (std::size_t i = 0; i < differs.size(); ++i) {
    if (differs[i]) different.push_back(batch.blocks[i]);
  }
  return different;
}

std::vector<std::optional<MappedBlock>> map_blocks(
    const Request& request, const Ids& ids,
    const std::optional<Dict<std::uintptr_t, std::optional<Memory>>>& mappings, bool is_writable) {
  std::vector<std::optional<MappedBlock>> mapped;
  for (const std::uint32_t id : ids) {
    auto& place = mapped.emplace_back();
    const Block& block = request.layout.blocks.at(id);
    const Storage& storage = request.manifest->storages[block.storage];
    if (block.size_bytes == 0 || storage.extent.deflated || storage.big_endian || block.is_cast()) {
      continue;
    }
    const Source& source = *storage.extent.source;
    const auto map = [&](std::uint64_t from, std::uint64_t size_bytes) -> nb::object {
      const auto data =
          stage(*request.manifest, [&] { return source.map_part(from, size_bytes, is_writable); });
      return data ? nb::cast(Memory{data, size_bytes}) : nb::none();
    };
    const std::uint64_t file_offset = storage.extent.file_offset + block.offset_bytes;
    const nb::int_ key(reinterpret_cast<std::uintptr_t>(&source));
    if (mappings && !mappings->contains(key)) (*mappings)[key] = map(0, source.size());
    const nb::object memory = mappings ? (*mappings)[key] : map(file_offset, block.size_bytes);
    if (memory.is_none()) continue;
    const std::uint64_t offset = mappings ? file_offset : 0;
    const std::byte* const start = nb::cast<Memory&>(memory).data.get() + offset;
    if (reinterpret_cast<std::uintptr_t>(start) % element_bytes(block.saved) == 0) {
      place = {memory, offset};
    }
  }
  return mapped;
}

BlockPart part_of(const Request& request, std::uint32_t id) {
  const Reference& reference = request.manifest->references.at(id);
  const Block& block = request.layout.blocks[request.block_of(id)];
  return {request.block_of(id), block.saved, reference.dtype,
          static_cast<std::int64_t>(reference.offset_bytes - block.offset_bytes),
          reference.size_bytes};
}

Ids bare_blocks(const Request& request) {
  Ids blocks;
  for (const std::uint32_t id : request.selection.references) {
    if (request.manifest->references[id].users == 0) blocks.push_back(request.block_of(id));
  }
  return blocks;
}

void bind_block_records(nb::module_& module) {
  constexpr auto kShared = nb::rv_policy::reference;
  nb::class_<DeviceTraits>(module, "DeviceTraits")
      .def(
          "__init__",
          [](DeviceTraits* self, bool has_storage, bool holds_sparse,
             const std::vector<const DTypeTraits*>& lacks) {
            new (self) DeviceTraits{.typed = !has_storage, .holds_sparse = holds_sparse};
            for (const DTypeTraits* dtype : lacks) self->lacks.push_back(dtype->dtype);
          },
          "has_storage"_a, "holds_sparse"_a, "lacks"_a = nb::tuple());
  nb::class_<BlockSpec>(module, "BlockSpec", "Blocks that are alike in all this share one object.")
      .def_prop_ro(
          "dtype", [](const BlockSpec& self) { return to_record(self.dtype); }, kShared)
      .def_ro("size_bytes", &BlockSpec::size_bytes, "After any cast.")
      .def_ro("file_bytes", &BlockSpec::file_bytes, "Before it.")
      .def_ro("shape", &BlockSpec::shape, "Of its only tensor, if one fills it.")
      .def_ro("strides", &BlockSpec::strides, "Of that tensor, unless it is contiguous.");
  nb::class_<Batch>(module, "Batch", "With no device, the blocks are only verified.")
      .def(nb::init<Ids, std::shared_ptr<Device>, std::vector<std::uint64_t>>(), "blocks"_a,
           "device"_a.none(), "handles"_a);
  nb::class_<MappedBlock>(module, "MappedBlock")
      .def_prop_ro("memory",
                   [](const MappedBlock& self) { return nb::handle_t<Memory>(self.memory); })
      .def_ro("offset", &MappedBlock::offset);
  using Part = const BlockPart&;
  nb::class_<BlockPart>(module, "BlockPart",
                        "Where a reference lies in its block, before any cast.")
      .def_ro("block", &BlockPart::block)
      .def_prop_ro(
          "saved_dtype", [](Part self) { return to_record(self.saved); }, kShared)
      .def_prop_ro(
          "declared_dtype", [](Part self) { return to_record(self.declared); }, kShared,
          "That of the storage's class.")
      .def_ro("start_bytes", &BlockPart::start_bytes, "Negative if the block was trimmed.")
      .def_ro("size_bytes", &BlockPart::size_bytes);
}

}  // namespace

void bind_blocks(nb::module_& module, nb::class_<Request>& request) {
  bind_block_records(module);
  module.def(
      "overflow_warning",
      [](const List<nb::str>& names, std::string_view dtype) {
        return overflow_warning(from_strs(names), dtype);
      },
      "names"_a, "dtype"_a);
  using Self = const Request&;
  request
      .def("lay_out", &lay_out_blocks, "cast"_a.none(), "unshared"_a, "traits"_a,
           "casts_all"_a = false)
      .def("block_destinations", &block_destinations)
      .def("file_bytes", &file_bytes)
      .def("bare_blocks", &bare_blocks, "Those that something other than a tensor refers to.")
      .def("map", &map_blocks, "blocks"_a, "mappings"_a.none(), "is_writable"_a,
           "None for a block that cannot be used as it lies. `mappings` keeps each file's mapping; "
           "without it, each block is mapped alone.")
      .def("fill", &fill_blocks, "batches"_a, "host_budget"_a, "verify"_a, "progress"_a,
           "Returns the bytes that it read.")
      .def(
          "take_overflowed",
          [](Request& self) { return to_strs(std::exchange(self.overflowed, {})); },
          "The tensors in which `fill` has made a finite value infinite since the last call.")
      .def("wrapper_devices", &wrapper_devices,
           "Where device_map puts each wrapper subclass, in the order of the pickle. A name is "
           "empty, and the list may be, where it does not say.")
      .def("find_different", &find_different, "batch"_a, "host_budget"_a, "verify"_a, "progress"_a,
           "The blocks whose buffers do not hold what `fill` would put there.")
      .def("reference", &part_of)
      .def("key",
           [](Self self, std::uint32_t block) {
             return to_str(self.manifest->storages[self.layout.blocks.at(block).storage].key);
           })
      .def("describe", [](Self self, std::uint32_t block) {
        return describe_storage(*self.manifest, self.layout.blocks.at(block).storage);
      });
}

}  // namespace tensorlift::python
