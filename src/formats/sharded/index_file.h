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

// The text and counts in its "metadata", but for "total_size": each key, and its value as JSON.
using IndexNotes = std::vector<std::pair<std::string, std::string>>;

// Pairs of a file's name and the name that it is to get.
using Renames = std::vector<std::pair<std::string, std::string>>;

struct IndexFile {
  WeightMap weight_map;
  IndexNotes notes;
};

// Throws `corrupt` for any other JSON, and for an unfinished index.
IndexFile read_index(const Source& index);

std::string index_text(const IndexFile& index, std::uint64_t total_bytes);

// Stands in for an index while the files of `shards` are being replaced. It has no "weight_map", so
// readers refuse it; with no index at all, they would go on to an older file in the folder.
// `renames`, if there are any, are what is left to do.
std::string unfinished_index_text(const std::vector<std::string>& shards, const Renames& renames);

// The files that an index names, finished or not, as it spells them.
std::vector<std::string> read_shard_names(const Source& index);

}  // namespace tensorlift
