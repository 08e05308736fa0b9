// The part of a checkpoint that one load wants.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "manifest/manifest.h"

namespace tensorlift {

// Each list is sorted.
struct Selection {
  std::vector<NodeId> nodes;  // To rebuild, edits included. What only a leaf uses is left out.
  std::vector<std::uint32_t> tensors;
  std::vector<std::uint32_t> references;
  std::unordered_set<std::uint32_t> dropped_operands;  // Items to leave out of their dicts.

  // Where `reference`, which must be selected, stands in `references`.
  std::size_t position_of(std::uint32_t reference) const;
};

Selection select_all(const Manifest& manifest);

// The root, with its dicts thinned to the named values. Any other container that holds one is kept
// whole. Throws `invalid_argument` for a name that names nothing.
Selection select_keys(const Manifest& manifest, const std::vector<std::string>& keys);

// These values alone, with all they need but those items.
Selection select_values(const Manifest& manifest, std::span<const NodeId> values,
                        std::unordered_set<std::uint32_t> dropped_operands = {});

// These dense tensors, and no graph.
Selection select_tensors(const Manifest& manifest, std::vector<std::uint32_t> tensors);

// For each entry of the index, whether a key names it or something that holds it.
std::vector<bool> match_keys(const Manifest& manifest, const std::vector<std::string>& keys);

}  // namespace tensorlift
