#include "manifest/arrays.h"

#include <algorithm>

#include "base/dtype_traits.h"

namespace tensorlift {

std::uint64_t Array::size_bytes() const {
  std::uint64_t count = 1;
  for (const std::int64_t size : shape)
    count = checked_multiply(count, static_cast<std::uint64_t>(size));
  return packed_bytes(dtype, count);
}

NodeId add_array(Manifest& manifest, const Array& array, const Extent& extent) {
  std::vector<std::int64_t> strides(array.shape.size());
  std::uint64_t step = 1;
  for (std::size_t i = strides.size(); i-- > 0;) {
    strides[i] = static_cast<std::int64_t>(step);
    step = checked_multiply(step,
                            static_cast<std::uint64_t>(std::max<std::int64_t>(array.shape[i], 1)));
  }
  return add_array(manifest, array, strides, extent);
}

NodeId add_array(Manifest& manifest, const Array& array, std::span<const std::int64_t> strides,
                 const Extent& extent) {
  const NodeId node = manifest.graph.add_node(pickle::Kind::external, {});
  const std::uint32_t reference =
      manifest.add_reference({.node = node,
                              .storage = manifest.add_storage(array.name, "cpu", extent),
                              .dtype = array.dtype,
                              .size_bytes = extent.size_bytes});
  manifest.add_dense({.node = node, .reference = reference, .dtype = array.dtype, .is_leaf = true},
                     array.shape, strides);
  return node;
}

void set_root_dict(Manifest& manifest, std::span<const NodeId> items) {
  manifest.root = manifest.graph.add_value(pickle::Kind::dict);
  manifest.graph.add_edit(pickle::Kind::set_items, manifest.root, items);
  manifest.pickle.reset();
}

}  // namespace tensorlift
