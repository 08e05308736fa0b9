// Everything that a checkpoint says of itself, validated, and none of its tensor data.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "pickle/graph.h"
#include "source/extent.h"
#include "tensorlift/checkpoint.h"

namespace tensorlift {

using pickle::NodeId;

struct Index;

// Bytes in the file that one or more tensors view.
struct Storage {
  std::string key;
  std::uint32_t location = 0;  // In Manifest::locations.
  Extent extent{};
  bool big_endian = false;
};

// Why a dense tensor is in the file.
enum class Role : std::uint8_t { value, sparse_part, quantization_parameter, nested_layout };

// One mention of a storage in the object graph. As a rule, each tensor has its own.
struct Reference {
  NodeId node = kNone;
  std::uint32_t storage = kNone;
  DType dtype = DType::uint8;      // Of the storage's class.
  std::uint64_t offset_bytes = 0;  // Old formats can name a slice of a storage.
  std::uint64_t size_bytes = 0;
  // The rest sums up the tensors that use this reference.
  std::uint32_t users = 0;
  std::uint32_t first_user = kNone;
  bool mixed_dtypes = false;
  Role role = Role::value;
};

// A strided view of a reference.
struct Dense {
  NodeId node = kNone;
  std::uint32_t reference = kNone;  // kNone on the meta device.
  DType dtype = DType::uint8;
  std::uint64_t offset = 0;  // In elements, from the start of the reference.
  bool requires_grad = false;
  bool is_leaf = false;  // The fields here say all there is to say of its node.
  bool is_lazy = false;  // torch has yet to conjugate or negate the stored values.
  // Set by Manifest::add_dense.
  std::uint32_t rank = 0;
  std::size_t first_dimension = 0;
  std::uint64_t count = 0;  // Of elements.
  std::uint64_t reach = 0;  // Elements from its first to its last, both included.

  // Whether its values are just the elements in the file.
  bool is_plain() const;
};

struct Record {
  std::string name;
  Extent extent;
};

// Built by one thread, then immutable and shared.
struct Manifest {
  std::string name;
  Format format = Format::zip;
  std::vector<std::shared_ptr<Source>> sources;
  // Sources that are worked out from those. A manifest of slices shares them.
  std::shared_ptr<std::vector<std::shared_ptr<Source>>> derived_sources;
  std::map<std::string, std::string> metadata;
  std::set<std::string> json_metadata;  // The keys whose values are not text, and stand as JSON.
  bool has_metadata = false;            // It may still be empty.
  // The keys in a shard index's metadata, and their values as JSON.
  std::vector<std::pair<std::string, std::string>> index_notes;

  pickle::Graph graph;
  NodeId root = kNone;
  NodeId constants = kNone;                    // TorchScript's tuple of constants.
  std::unordered_map<NodeId, NodeId> aliases;  // Persistent ids that stand for an earlier node.
  std::optional<Extent> pickle;                // The pickle of `root`, if one gives all of it.
  std::vector<Record> script_records;          // A TorchScript archive's, but for its storages.
  std::uint64_t end_offset = 0;                // Where torch.load leaves a file object.

  std::vector<std::string> locations;
  std::vector<Storage> storages;
  std::vector<std::string_view> stored_types;  // GGUF's names, by storage. It may end early.
  std::vector<Reference> references;           // Ordered by node.
  std::vector<Dense> tensors;                  // Ordered by node.

  // Makes room for about this many plain tensors: a large vector is copied each time that it grows.
  void reserve_for(std::size_t count);

  // Holds a derived source, and returns all of it.
  Extent keep(std::shared_ptr<Source> derived);

  std::uint32_t add_location(std::string_view tag);
  std::uint32_t add_storage(std::string key, std::string_view location, const Extent& extent);

  // Each throws unless what it adds lies inside what it views.
  std::uint32_t add_reference(const Reference& reference);
  void add_dense(Dense dense, std::span<const std::int64_t> shape,
                 std::span<const std::int64_t> strides);

  std::span<const std::int64_t> shape(const Dense& dense) const {
    return std::span(dimensions_).subspan(dense.first_dimension, dense.rank);
  }

  std::span<const std::int64_t> strides(const Dense& dense) const {
    return std::span(dimensions_).subspan(dense.first_dimension + dense.rank, dense.rank);
  }

  // Each gives kNone if the node is no such thing.
  std::uint32_t reference_at(NodeId node) const;
  std::uint32_t dense_at(NodeId node) const;

  NodeId resolve_alias(NodeId node) const;

  const Storage& storage_of(std::uint32_t reference) const {
    return storages[references[reference].storage];
  }

  // The names of the values in the graph. Built on first use: a plain load needs none.
  const Index& index() const;

  // Whether a load's `dtype` leaves this dense tensor alone: it is not floating, or is packed, a
  // step count or a quantization scale.
  bool keeps_dtype(std::uint32_t tensor) const;

  // Gives that answer for each tensor, in a manifest that lacks the neighbours which decide it.
  void set_kept_dtypes(std::vector<bool> kept) { kept_dtypes_ = std::move(kept); }

 private:
  std::vector<std::int64_t> dimensions_;
  std::map<std::string, std::uint32_t, std::less<>> location_ids_;
  mutable std::mutex index_mutex_;
  mutable std::shared_ptr<const Index> index_;
  mutable std::mutex kept_dtypes_mutex_;
  mutable std::vector<bool> kept_dtypes_;  // Filled on first use.
};

// Whether these are the strides that torch gives a new tensor of this shape.
bool is_contiguous(std::span<const std::int64_t> shape, std::span<const std::int64_t> strides);

// Throws `limit` if a tensor of this many dimensions is not accepted.
void check_rank(std::uint64_t rank);

}  // namespace tensorlift
