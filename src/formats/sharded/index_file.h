// The text of a shard index.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "tensorlift/source.h"

namespace tensorlift {

// Pairs of a tensor's name and its shard's.
using WeightMap = std::vector<std::pair<std::string, std::string>>;

// Throws `corrupt` for any other JSON, and for an unfinished index.
WeightMap read_weight_map(const Source& index);

std::string index_text(const WeightMap& weight_map, std::uint64_t total_bytes);

// Stands in for an index while the files of `shards` are being replaced. It has no "weight_map", so
// readers refuse it; with no index at all, they would go on to an older file in the folder.
std::string unfinished_index_text(const std::vector<std::string>& shards);

// The files that an index names, finished or not, as it spells them.
std::vector<std::string> read_shard_names(const Source& index);

}  // namespace tensorlift
