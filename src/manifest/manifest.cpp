#include "manifest/manifest.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/dtype_traits.h"
#include "base/limits.h"
#include "manifest/cast_rules.h"
#include "manifest/index.h"

namespace tensorlift {
namespace {

template <class Row>
std::uint32_t find_by_node(const std::vector<Row>& rows, NodeId node) {
  if (rows.empty() || node > rows.back().node) return kNone;
  if (node == rows.back().node) return static_cast<std::uint32_t>(rows.size() - 1);  // In a parse.
  const auto found = std::ranges::lower_bound(rows, node, {}, &Row::node);
  if (found == rows.end() || found->node != node) return kNone;
  return static_cast<std::uint32_t>(found - rows.begin());
}

void measure(Dense& dense, std::span<const std::int64_t> shape,
             std::span<const std::int64_t> strides) {
  const auto negative = [](std::int64_t value) { return value < 0; };
  if (shape.size() != strides.size() || std::ranges::any_of(shape, negative) ||
      std::ranges::any_of(strides, negative)) {
    corrupt("a tensor has the impossible shape {} with strides {}", shape, strides);
  }
  dense.count = 1;
  for (const std::int64_t size : shape) {
    dense.count = checked_multiply(dense.count, static_cast<std::uint64_t>(size));
  }
  // Its size must still fit after a cast to the widest type.
  checked_multiply(dense.count, element_bytes(DType::complex128));
  if (dense.count == 0) return;
  dense.reach = 1;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    const auto steps = static_cast<std::uint64_t>(shape[i] - 1);
    dense.reach =
        checked_add(dense.reach, checked_multiply(steps, static_cast<std::uint64_t>(strides[i])));
  }
}

}  // namespace

std::string_view to_string(Format format) {
  static constexpr std::array<std::string_view, 10> kNames = {
      "zip",     "legacy", "tar", "torchscript", "safetensors",
      "sharded", "gguf",   "dcp", "zero",        "pt2"};
  return kNames.at(static_cast<std::size_t>(format));
}

bool is_contiguous(std::span<const std::int64_t> shape, std::span<const std::int64_t> strides) {
  std::uint64_t step = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    if (static_cast<std::uint64_t>(strides[i]) != step) return false;
    step *= static_cast<std::uint64_t>(std::max<std::int64_t>(shape[i], 1));
  }
  return true;
}

void check_rank(std::uint64_t rank) {
  if (rank > limits::kRank) {
    fail(ErrorKind::limit, "a tensor is over the limit of {} dimensions", limits::kRank);
  }
}

bool Dense::is_plain() const {
  return reference != kNone && !is_lazy && !is_quantized(dtype);
}

void Manifest::reserve_for(std::size_t count) {
  storages.reserve(count);
  references.reserve(count);
  tensors.reserve(count);
  dimensions_.reserve(4 * count);
}

Extent Manifest::keep(std::shared_ptr<Source> derived) {
  if (!derived_sources) derived_sources = std::make_shared<std::vector<std::shared_ptr<Source>>>();
  const Source& source = *derived_sources->emplace_back(std::move(derived));
  return Extent::plain(source, 0, source.size());
}

std::uint32_t Manifest::add_location(std::string_view tag) {
  if (const auto known = location_ids_.find(tag); known != location_ids_.end()) {
    return known->second;
  }
  if (locations.size() >= limits::kLocations) {
    fail(ErrorKind::limit, "the file is over the limit of {} devices", limits::kLocations);
  }
  locations.emplace_back(tag);
  return location_ids_[locations.back()] = static_cast<std::uint32_t>(locations.size() - 1);
}

std::uint32_t Manifest::add_storage(std::string key, std::string_view location,
                                    const Extent& extent) {
  if (storages.size() >= limits::kRecords) {
    fail(ErrorKind::limit, "the file is over the limit of {} storages", limits::kRecords);
  }
  storages.push_back({std::move(key), add_location(location), extent});
  return static_cast<std::uint32_t>(storages.size() - 1);
}

std::uint32_t Manifest::add_reference(const Reference& reference) {
  const Storage& storage = storages[reference.storage];
  const std::uint64_t end = checked_add(reference.offset_bytes, reference.size_bytes);
  if (end > storage.extent.size_bytes) {
    corrupt("a slice of storage {} ends at byte {}, but the storage has {} bytes",
            quote(storage.key), end, storage.extent.size_bytes);
  }
  references.push_back(reference);
  return static_cast<std::uint32_t>(references.size() - 1);
}

void Manifest::add_dense(Dense dense, std::span<const std::int64_t> shape,
                         std::span<const std::int64_t> strides) {
  check_rank(std::max(shape.size(), strides.size()));
  pickle::check_value_count(dimensions_.size() / 2);
  measure(dense, shape, strides);
  if (dense.reference != kNone) {
    Reference& reference = references[dense.reference];
    const std::uint64_t end = packed_bytes(dense.dtype, checked_add(dense.offset, dense.reach));
    if (dense.count != 0 && end > reference.size_bytes) {
      corrupt("a tensor of shape {} reaches byte {} of storage {}, which has {} bytes", shape, end,
              quote(storages[reference.storage].key), reference.size_bytes);
    }
    if (reference.offset_bytes % element_bytes(dense.dtype) != 0) {
      corrupt("a slice of storage {} splits an element", quote(storages[reference.storage].key));
    }
    if (reference.users++ == 0) {
      reference.first_user = static_cast<std::uint32_t>(tensors.size());
    } else if (tensors[reference.first_user].dtype != dense.dtype) {
      reference.mixed_dtypes = true;
    }
  }
  dense.rank = static_cast<std::uint32_t>(shape.size());
  dense.first_dimension = dimensions_.size();
  dimensions_.insert(dimensions_.end(), shape.begin(), shape.end());
  dimensions_.insert(dimensions_.end(), strides.begin(), strides.end());
  tensors.push_back(dense);
}

std::uint32_t Manifest::reference_at(NodeId node) const {
  return find_by_node(references, node);
}

std::uint32_t Manifest::dense_at(NodeId node) const {
  return find_by_node(tensors, node);
}

NodeId Manifest::resolve_alias(NodeId node) const {
  if (graph.kind(node) != pickle::Kind::persistent) return node;
  const auto alias = aliases.find(node);
  return alias == aliases.end() ? node : alias->second;
}

const Index& Manifest::index() const {
  const std::lock_guard lock(index_mutex_);
  if (!index_) index_ = naming_file(name, [this] { return build_index(*this); });
  return *index_;
}

bool Manifest::keeps_dtype(std::uint32_t tensor) const {
  const Dense& dense = tensors[tensor];
  if (!is_cast_source(dense.dtype)) return true;
  if (dense.reference == kNone) return false;
  if (references[dense.reference].role == Role::quantization_parameter) return true;
  const std::lock_guard lock(kept_dtypes_mutex_);
  if (kept_dtypes_.empty()) kept_dtypes_ = find_counts_and_scales(*this);
  return kept_dtypes_[tensor];
}

}  // namespace tensorlift
