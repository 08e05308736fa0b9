#include "api/load.h"

#include <algorithm>
#include <chrono>

#include "base/dtype_traits.h"
#include "manifest/rebuild.h"
#include "placement/advice.h"
#include "plan/plan.h"
#include "transfer/compare.h"
#include "transfer/transfer.h"

namespace tensorlift {
namespace {

using Devices = std::vector<std::shared_ptr<Device>>;

// Tensors from devices without storage can lie in the pickle itself, as NumPy arrays.
void refuse_pickled_data(const Manifest& manifest, const Entry& entry) {
  const auto value = tensor_at(manifest, entry.node);
  if (!value || !value->parts.empty() || value->state != kNone) return;
  fail(ErrorKind::unsupported,
       "tensor {}: its data lies inside the pickle; load it with the Python package",
       quote(entry.name));
}

std::vector<const Entry*> wanted_entries(const Manifest& manifest, const LoadOptions& options) {
  const auto& entries = manifest.index().entries;
  const std::vector<bool> matched =
      options.keys ? match_keys(manifest, *options.keys) : std::vector<bool>(entries.size(), true);
  std::vector<const Entry*> wanted;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (!matched[i] || !entries[i].is_tensor) continue;
    if (entries[i].dense == kNone) {
      refuse_pickled_data(manifest, entries[i]);
    } else {
      wanted.push_back(&entries[i]);
    }
  }
  return wanted;
}

[[noreturn]] void absent_device(const Manifest& manifest, const Error& cause) {
  std::vector<std::string> present;
  for (const BackendInfo& backend : list_backends()) {
    for (const DeviceInfo& device : backend.devices) present.push_back(device.name);
  }
  fail(ErrorKind::unavailable, "{}; {} (--device {})", cause.what(),
       absent_device_advice(manifest.locations, present), present.size() > 1 ? present[1] : "cpu");
}

// Opens the devices in use. Spellings of one device, such as "cuda" and "cuda:0", become one.
Devices open_devices(const Manifest& manifest, const LoadOptions& options,
                     Destinations& destinations) {
  Devices devices(destinations.devices.size());
  std::vector<std::uint32_t> same_as(devices.size(), kNone);
  for (std::uint32_t& id : destinations.of_reference) {
    if (same_as[id] == kNone && destinations.devices[id] != "meta") {
      std::shared_ptr<Device> device;
      try {
        device = options.open_device(destinations.devices[id]);
      } catch (const Error& error) {
        if (error.kind() == ErrorKind::unavailable) absent_device(manifest, error);
        throw;
      }
      if (!device) fail(ErrorKind::invalid_argument, "open_device returned null");
      const auto earlier = std::ranges::find_if(devices, [&](const auto& open) {
        return open && open->caps().name == device->caps().name;
      });
      same_as[id] =
          earlier == devices.end() ? id : static_cast<std::uint32_t>(earlier - devices.begin());
      if (same_as[id] == id) devices[id] = device;
    }
    if (same_as[id] != kNone) id = same_as[id];
  }
  return devices;
}

// `users` holds each block's first tensor.
std::vector<Buffer> allocate(const Manifest& manifest, const LoadOptions& options,
                             std::vector<Block>& blocks, const std::vector<const Tensor*>& users) {
  std::vector<Buffer> buffers(blocks.size());
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    Device* const device = users[i]->device.get();
    if (device == nullptr) {
      blocks[i].size_bytes = 0;  // Nothing is read for "meta".
      continue;
    }
    const std::uint64_t size_bytes = blocks[i].buffer_bytes();
    try {
      buffers[i] = options.allocate ? options.allocate(*device, users[i]->info, size_bytes)
                                    : device->allocate(size_bytes);
    } catch (const Error& error) {
      throw error.about(describe_storage(manifest, blocks[i].storage));
    }
  }
  return buffers;
}

void set_dtype(TensorInfo& info, DType dtype) {
  info.size_bytes = info.size_bytes / element_bytes(info.dtype) * element_bytes(dtype);
  info.dtype = dtype;
}

}  // namespace

TensorInfo describe_tensor(const Manifest& manifest, const Entry& entry) {
  const Dense& dense = manifest.tensors[entry.dense];
  const auto shape = manifest.shape(dense);
  const auto strides = manifest.strides(dense);
  TensorInfo info{.name = entry.name,
                  .dtype = dense.dtype,
                  .shape = {shape.begin(), shape.end()},
                  .strides = {strides.begin(), strides.end()},
                  .offset = dense.offset,
                  .size_bytes = packed_bytes(dense.dtype, dense.count),
                  .storage = std::nullopt,
                  .saved_device = "meta",
                  .is_lazy = dense.is_lazy};
  if (dense.reference != kNone) {
    const Reference& reference = manifest.references[dense.reference];
    info.offset += reference.offset_bytes / element_bytes(dense.dtype);
    info.storage = reference.storage;
    if (reference.storage < manifest.stored_types.size()) {
      info.stored_type = manifest.stored_types[reference.storage];
    }
    info.saved_device = manifest.locations[manifest.storages[reference.storage].location];
  }
  return info;
}

Weights load_weights(const Manifest& manifest, const LoadOptions& options) {
  check_host_budget(options.transfer.host_budget);
  const std::vector<const Entry*> entries = wanted_entries(manifest, options);
  std::vector<std::uint32_t> tensors;
  tensors.reserve(entries.size());
  for (const Entry* entry : entries) tensors.push_back(entry->dense);
  const Selection selection = select_tensors(manifest, std::move(tensors));
  Destinations destinations = choose_destinations(manifest, selection, options.map_location,
                                                  options.device_map, options.bookkeeping_on_cpu);
  const Devices devices = open_devices(manifest, options, destinations);
  Layout layout = lay_out(manifest, selection, destinations, {.cast = options.dtype});

  Weights weights;
  weights.tensors.reserve(entries.size());
  std::vector<std::uint32_t> block_of(entries.size(), kNone);
  std::vector<const Tensor*> first_users(layout.blocks.size());
  for (std::size_t i = 0; i < entries.size(); ++i) {
    Tensor& tensor = weights.tensors.emplace_back();
    tensor.info = describe_tensor(manifest, *entries[i]);
    const std::uint32_t reference = manifest.tensors[entries[i]->dense].reference;
    if (reference == kNone) {
      if (options.dtype && is_cast_source(tensor.info.dtype))
        set_dtype(tensor.info, *options.dtype);
      continue;
    }
    block_of[i] = layout.of_reference[selection.position_of(reference)];
    const Block& block = layout.blocks[block_of[i]];
    if (block.is_cast()) set_dtype(tensor.info, block.dtype);
    tensor.device = devices[block.device];
    if (first_users[block_of[i]] == nullptr) first_users[block_of[i]] = &tensor;
  }
  const std::vector<Buffer> buffers = allocate(manifest, options, layout.blocks, first_users);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (block_of[i] != kNone) weights.tensors[i].buffer = buffers[block_of[i]];
  }

  std::vector<Device*> targets;
  for (const auto& device : devices) targets.push_back(device.get());
  OverflowLog overflows(manifest);
  weights.stats = transfer(manifest, layout.blocks, buffers, targets, options.transfer, &overflows);
  weights.stats.overflowed = overflows.names(selection, layout);
  if (options.compare) {
    const auto start = std::chrono::steady_clock::now();
    weights.stats.compared_bytes =
        compare_with_file(manifest, layout.blocks, buffers, targets, options.transfer);
    weights.stats.compare_seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  return weights;
}

}  // namespace tensorlift
