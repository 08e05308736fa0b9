#include "placement/layout.h"

#include <algorithm>
#include <memory_resource>
#include <unordered_map>

#include "base/dtype_traits.h"
#include "manifest/index.h"

namespace tensorlift {
namespace {

// Whether the tensor's elements fill their range with no gap and no overlap, in any order.
bool is_packed(const Manifest& manifest, const Dense& dense) {
  if (dense.count != dense.reach) return false;
  const auto shape = manifest.shape(dense);
  const auto strides = manifest.strides(dense);
  for (std::int64_t step = 1; static_cast<std::uint64_t>(step) < dense.count;) {
    std::size_t axis = 0;
    while (axis < shape.size() && (shape[axis] == 1 || strides[axis] != step)) ++axis;
    if (axis == shape.size()) return false;
    step *= shape[axis];
  }
  return true;
}

class LayoutBuilder {
 public:
  LayoutBuilder(const Manifest& manifest, const LayoutOptions& options)
      : manifest_(manifest), options_(options) {}

  void reserve(std::size_t count) {
    layout_.blocks.reserve(count);
    layout_.of_reference.reserve(count);
    shared_.reserve(count);
  }

  void add(const Reference& reference, std::uint32_t device) {
    if (reference.role == Role::sparse_part && !traits_of(device).holds_sparse) {
      device = kCpuDestination;
    }
    Block block = block_for(reference, device);
    const bool typed = block.is_cast() || traits_of(device).typed;
    if (reference.mixed_dtypes && (typed || is_big_endian(block))) mixed_dtypes(block);
    if (options_.unshared) trim(block, reference);
    block.sole_tensor = sole_tensor(block, reference);
    if (!typed && block.size_bytes % element_bytes(block.saved) != 0) make_untyped(block);

    auto id = static_cast<std::uint32_t>(layout_.blocks.size());
    if (!options_.unshared) {
      const std::uint64_t type = typed ? static_cast<std::uint64_t>(block.saved) + 1 : 0;
      const std::uint64_t cast = block.is_cast() ? static_cast<std::uint64_t>(block.dtype) + 1 : 0;
      const std::uint64_t key =
          std::uint64_t{block.storage} << 32 | device << 12 | cast << 6 | type;
      id = shared_.try_emplace(key, id).first->second;
    }
    layout_.of_reference.push_back(id);
    if (id == layout_.blocks.size()) return layout_.blocks.push_back(block);
    Block& earlier = layout_.blocks[id];
    earlier.sole_tensor = kNone;
    if (earlier.saved != block.saved && is_big_endian(block)) mixed_dtypes(block);
  }

  Block block_alone(const Reference& reference) const {
    Block block = block_for(reference, 0);
    trim(block, reference);
    return block;
  }

  Layout finish() { return std::move(layout_); }

 private:
  const DeviceTraits& traits_of(std::uint32_t device) const {
    return device < options_.traits.size() ? options_.traits[device] : default_traits_;
  }

  bool is_big_endian(const Block& block) const {
    return manifest_.storages[block.storage].big_endian && block.size_bytes != 0;
  }

  DType dtype_for(std::uint32_t tensor, std::uint32_t device) const {
    const DType saved = manifest_.tensors[tensor].dtype;
    if (!options_.cast || !is_cast_source(saved)) return saved;
    if (options_.casts_all || !manifest_.keeps_dtype(tensor)) return *options_.cast;
    return std::ranges::count(traits_of(device).lacks, saved) == 0 ? saved : DType::float32;
  }

  Block block_for(const Reference& reference, std::uint32_t device) const {
    const bool used = reference.users != 0;
    const DType saved = used ? manifest_.tensors[reference.first_user].dtype : reference.dtype;
    return {.storage = reference.storage,
            .device = device,
            .saved = saved,
            .dtype = used ? dtype_for(reference.first_user, device) : saved,
            .size_bytes = manifest_.storages[reference.storage].extent.size_bytes};
  }

  void make_untyped(Block& block) const {
    if (is_big_endian(block)) mixed_dtypes(block);
    block.saved = block.dtype = DType::uint8;
  }

  void trim(Block& block, const Reference& reference) const {
    block.offset_bytes = reference.offset_bytes;
    block.size_bytes = reference.size_bytes;
    if (reference.users != 1 || is_quantized(block.saved)) return;
    const Dense& dense = manifest_.tensors[reference.first_user];
    block.size_bytes = dense.reach * element_bytes(dense.dtype);
    if (dense.reach != 0) block.offset_bytes += dense.offset * element_bytes(dense.dtype);
  }

  std::uint32_t sole_tensor(const Block& block, const Reference& reference) const {
    if (reference.users != 1 || is_quantized(block.saved)) return kNone;
    const Dense& dense = manifest_.tensors[reference.first_user];
    const bool covers = dense.count * element_bytes(dense.dtype) == block.size_bytes &&
                        (dense.count != 0 || dense.offset == 0);
    return covers && is_packed(manifest_, dense) ? reference.first_user : kNone;
  }

  [[noreturn]] void mixed_dtypes(const Block& block) const {
    fail(ErrorKind::unsupported,
         "{}: its storage is viewed as several dtypes, so it cannot be cast, byte-swapped or put "
         "on a device without storage",
         describe_storage(manifest_, block.storage));
  }

  const Manifest& manifest_;
  const LayoutOptions& options_;
  DeviceTraits default_traits_;
  Layout layout_;
  std::pmr::monotonic_buffer_resource nodes_;
  std::pmr::unordered_map<std::uint64_t, std::uint32_t> shared_{&nodes_};
};

}  // namespace

Layout lay_out(const Manifest& manifest, const Selection& selection,
               const Destinations& destinations, const LayoutOptions& options) {
  if (options.cast) check_cast_target(to_string(*options.cast));
  LayoutBuilder builder(manifest, options);
  builder.reserve(selection.references.size());
  for (std::size_t i = 0; i < selection.references.size(); ++i) {
    builder.add(manifest.references[selection.references[i]], destinations.of_reference[i]);
  }
  return builder.finish();
}

std::optional<Block> block_of_plain_tensor(const Manifest& manifest, std::uint32_t tensor,
                                           std::optional<DType> cast) {
  const Dense& dense = manifest.tensors.at(tensor);
  if (!dense.is_leaf || !dense.is_plain() || dense.count == 0) return std::nullopt;
  const Reference& reference = manifest.references[dense.reference];
  if (reference.users != 1 || !is_contiguous(manifest.shape(dense), manifest.strides(dense))) {
    return std::nullopt;
  }
  Block block = LayoutBuilder(manifest, {.cast = cast}).block_alone(reference);
  block.sole_tensor = tensor;
  return block;
}

}  // namespace tensorlift
