#include "request.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>

#include "formats/index.h"
#include "transfer/transfer.h"

namespace tensorlift::python {
namespace {

using Ids = std::vector<std::uint32_t>;

// Runs a stage without the GIL, and names the file in its errors.
template <class Work>
auto stage(const Manifest& manifest, const Work& work) {
  return without_gil([&] { return naming_file(manifest.name, work); });
}

std::vector<std::string> from_strs(const nb::list& texts) {
  std::vector<std::string> strings;
  for (const nb::handle text : texts) strings.push_back(from_str(text));
  return strings;
}

Request request_root(const OpenCheckpoint& checkpoint, const std::optional<nb::list>& keys) {
  const Manifest& manifest = *checkpoint.manifest;
  const auto names = keys ? from_strs(*keys) : std::vector<std::string>();
  return {
      checkpoint.manifest,
      stage(manifest, [&] { return keys ? select_keys(manifest, names) : select_all(manifest); }),
      {manifest.root}};
}

Request request_tensors(const OpenCheckpoint& checkpoint, const nb::list& listed) {
  const Manifest& manifest = *checkpoint.manifest;
  const auto names = from_strs(listed);
  return stage(manifest, [&] {
    std::vector<NodeId> nodes;
    nodes.reserve(names.size());
    for (const std::string& name : names) nodes.push_back(manifest.index().tensor(name).node);
    return Request{checkpoint.manifest, select_values(manifest, nodes), nodes};
  });
}

// A request for these tensors' elements alone, and the fields of each; None for any that is not
// plain, which the request leaves out.
nb::object request_arrays(const OpenCheckpoint& checkpoint, const nb::list& names) {
  const Manifest& manifest = *checkpoint.manifest;
  const Index* index = without_gil([&] { return &manifest.index(); });
  Ids plain;
  nb::list fields;
  for (const std::string& name : from_strs(names)) {
    const std::uint32_t id = naming_file(manifest.name, [&] { return index->tensor(name).dense; });
    const bool is_plain = id != kNone && manifest.tensors[id].is_plain();
    if (is_plain) plain.push_back(id);
    fields.append(is_plain ? dense_fields(manifest, manifest.tensors[id]) : nb::none());
  }
  return nb::make_tuple(Request{checkpoint.manifest, select_tensors(manifest, plain), {}}, fields);
}

nb::list list_globals(const Request& request) {
  std::set<pickle::GlobalName> names;
  for (const NodeId node : request.selection.nodes) {
    if (const auto name = request.manifest->graph.as_global(node)) names.insert(*name);
  }
  nb::list listed;
  for (const auto& name : names)
    listed.append(nb::make_tuple(to_str(name.module), to_str(name.name)));
  return listed;
}

// Returns the devices' names.
nb::list place(Request& request, const MapLocation& rules, const nb::dict& by_name,
               bool bookkeeping_on_cpu) {
  DeviceMap device_map;
  for (const auto [name, device] : by_name)
    device_map.emplace_back(from_str(name), from_str(device));
  request.destinations = stage(*request.manifest, [&] {
    return choose_destinations(*request.manifest, request.selection, rules, device_map,
                               bookkeeping_on_cpu);
  });
  nb::list names;
  for (const std::string& name : request.destinations.devices) names.append(to_str(name));
  return names;
}

nb::object block_fields(const Manifest& manifest, const Block& block) {
  nb::object shape = nb::none();
  nb::object strides = nb::none();
  if (block.sole_tensor != kNone) {
    const Dense& dense = manifest.tensors[block.sole_tensor];
    shape = to_tuple(manifest.shape(dense));
    if (!is_contiguous(manifest.shape(dense), manifest.strides(dense))) {
      strides = to_tuple(manifest.strides(dense));
    }
  }
  return nb::make_tuple(block.device, static_cast<int>(block.dtype), block.buffer_bytes(),
                        block.size_bytes, shape, strides);
}

// Returns (device, dtype, buffer_bytes, size_bytes, shape, strides) for each block. The shape is
// its sole tensor's, or None; the strides are None too if that tensor is contiguous. Blocks that
// are alike in all this get one and the same tuple.
nb::list arrange(Request& request, std::optional<int> cast, bool unshared,
                 const std::vector<std::pair<bool, bool>>& traits) {
  const Manifest& manifest = *request.manifest;
  LayoutOptions options{.unshared = unshared};
  if (cast) options.cast = static_cast<DType>(*cast);
  for (const auto& [typed, holds_sparse] : traits) options.traits.push_back({typed, holds_sparse});
  request.layout = stage(manifest, [&] {
    return lay_out(manifest, request.selection, request.destinations, options);
  });
  nb::list blocks;
  std::unordered_map<std::string, nb::object> known;
  std::string key;
  for (const Block& block : request.layout.blocks) {
    const auto append = [&](const auto& values) {
      key.append(reinterpret_cast<const char*>(values.data()), std::span(values).size_bytes());
    };
    key.clear();
    append(std::array<std::uint64_t, 5>{block.device, static_cast<std::uint64_t>(block.dtype),
                                        block.buffer_bytes(), block.size_bytes,
                                        block.sole_tensor == kNone ? 0U : 1U});
    if (block.sole_tensor != kNone) {
      append(manifest.shape(manifest.tensors[block.sole_tensor]));
      append(manifest.strides(manifest.tensors[block.sole_tensor]));
    }
    nb::object& fields = known[key];
    if (!fields.is_valid()) fields = block_fields(manifest, block);
    blocks.append(fields);
  }
  return blocks;
}

// `lanes` holds (device, blocks, handles). With no device, the blocks are only verified.
// Returns the bytes that it read.
std::uint64_t fill(const Request& request, const nb::list& lanes, std::uint64_t host_budget,
                   bool verify, nb::handle progress) {
  std::vector<Block> blocks;
  std::vector<Buffer> buffers;
  std::vector<Device*> devices;
  if (lanes.size() == 1) {
    blocks.reserve(nb::len(nb::object(lanes[0][1])));
    buffers.reserve(blocks.capacity());
  }
  for (const nb::handle lane : lanes) {
    Device* const device = lane[0].is_none() ? nullptr : nb::cast<Device*>(lane[0]);
    const auto ids = nb::cast<Ids>(lane[1]);
    const auto handles = nb::cast<std::vector<std::uint64_t>>(lane[2]);
    for (std::size_t i = 0; i < ids.size(); ++i) {
      Block block = request.layout.blocks.at(ids[i]);
      if (device == nullptr && !(verify && request.manifest->storages[block.storage].extent.crc)) {
        continue;
      }
      block.device = static_cast<std::uint32_t>(devices.size());
      blocks.push_back(block);
      buffers.push_back({device == nullptr ? 0 : handles.at(i), block.buffer_bytes(), nullptr});
    }
    devices.push_back(device);
  }
  const TransferOptions options = transfer_options(host_budget, verify, progress);
  return stage(*request.manifest, [&] {
    return transfer(*request.manifest, blocks, buffers, devices, options).read_bytes;
  });
}

// Returns the blocks whose buffers do not hold what `fill` would put there.
Ids find_different(const Request& request, Device* device, const Ids& ids,
                   const std::vector<std::uint64_t>& handles, std::uint64_t host_budget,
                   bool verify, nb::handle progress) {
  std::vector<Block> blocks;
  std::vector<Buffer> buffers;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    blocks.push_back(request.layout.blocks.at(ids[i]));
    blocks.back().device = 0;
    buffers.push_back({handles.at(i), blocks.back().buffer_bytes(), nullptr});
  }
  const TransferOptions options = transfer_options(host_budget, verify, progress);
  const std::vector<bool> differs = stage(*request.manifest, [&] {
    return find_differences(*request.manifest, blocks, buffers, {&device, 1}, options);
  });
  Ids different;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (differs[i]) different.push_back(ids[i]);
  }
  return different;
}

// Returns (memory, offset) for each block whose bytes can be used where they lie, and else None.
// `mappings` keeps each source's mapping, for calls that are to share it.
nb::list map_blocks(const Request& request, const Ids& ids, const nb::dict& mappings) {
  nb::list mapped;
  for (const std::uint32_t id : ids) {
    const Block& block = request.layout.blocks.at(id);
    const Storage& storage = request.manifest->storages[block.storage];
    const Source& source = *storage.extent.source;
    const std::uint64_t offset = storage.extent.file_offset + block.offset_bytes;
    if (block.size_bytes == 0 || storage.extent.deflated || storage.big_endian || block.is_cast()) {
      mapped.append(nb::none());
      continue;
    }
    const nb::int_ key(reinterpret_cast<std::uintptr_t>(&source));
    if (!mappings.contains(key)) {
      const auto data = stage(*request.manifest, [&] { return source.map(); });
      mappings[key] = data ? nb::cast(Memory{data, source.size()}) : nb::none();
    }
    const nb::object memory = mappings[key];
    const bool aligned = !memory.is_none() && reinterpret_cast<std::uintptr_t>(
                                                  nb::cast<Memory&>(memory).data.get() + offset) %
                                                      element_bytes(block.saved) ==
                                                  0;
    mapped.append(aligned ? nb::object(nb::make_tuple(memory, offset)) : nb::none());
  }
  return mapped;
}

// (block, the block's dtype as saved, the storage class's dtype, start, size). The start is in
// bytes from the block's, and is negative if the block was trimmed.
nb::object reference_fields(const Request& request, std::uint32_t id) {
  const Reference& reference = request.manifest->references.at(id);
  const Block& block = request.layout.blocks[request.block_of(id)];
  return nb::make_tuple(
      request.block_of(id), static_cast<int>(block.saved), static_cast<int>(reference.dtype),
      static_cast<std::int64_t>(reference.offset_bytes - block.offset_bytes), reference.size_bytes);
}

// The blocks that something other than a tensor refers to.
Ids bare_blocks(const Request& request) {
  Ids blocks;
  for (const std::uint32_t id : request.selection.references) {
    if (request.manifest->references[id].users == 0) blocks.push_back(request.block_of(id));
  }
  return blocks;
}

nb::list meta_names(const Request& request) {
  const Manifest& manifest = *request.manifest;
  const auto is_meta = [&](std::uint32_t id) { return manifest.tensors[id].reference == kNone; };
  nb::list names;
  if (std::ranges::none_of(request.selection.tensors, is_meta)) return names;
  for (const Entry& entry : manifest.index().entries) {
    if (std::ranges::binary_search(request.selection.tensors, entry.dense) &&
        is_meta(entry.dense)) {
      names.append(quote(entry.name));
    }
  }
  return names;
}

}  // namespace

nb::object dense_fields(const Manifest& manifest, const Dense& dense) {
  return nb::make_tuple(dense.reference, static_cast<int>(dense.dtype), dense.offset,
                        to_tuple(manifest.shape(dense)), to_tuple(manifest.strides(dense)),
                        dense.requires_grad);
}

void bind_request(nb::module_& module) {
  using Self = const Request&;
  const auto storage_of = [](Self self, std::uint32_t block) -> const Storage& {
    return self.manifest->storages[self.layout.blocks.at(block).storage];
  };
  nb::class_<Request>(module, "Request")
      .def_static("root", &request_root, nb::arg("checkpoint"), nb::arg("keys").none())
      .def_static("tensors", &request_tensors)
      .def_static("arrays", &request_arrays)
      .def("globals", &list_globals)
      .def("meta_names", &meta_names)
      .def("place", &place)
      .def("arrange", &arrange, nb::arg("cast").none(), nb::arg("unshared"), nb::arg("traits"))
      .def("bare_blocks", &bare_blocks)
      .def("map", &map_blocks)
      .def("fill", &fill)
      .def("find_different", &find_different)
      .def("build", &build)
      .def("reference", &reference_fields)
      .def("key",
           [=](Self self, std::uint32_t block) { return to_str(storage_of(self, block).key); })
      .def("describe", [](Self self, std::uint32_t block) {
        return describe_storage(*self.manifest, self.layout.blocks.at(block).storage);
      });
}

}  // namespace tensorlift::python
