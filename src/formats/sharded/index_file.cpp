#include "formats/sharded/index_file.h"

#include <fmt/ranges.h>

#include <optional>

#include "base/fail.h"
#include "formats/json.h"

namespace tensorlift {
namespace {

constexpr std::string_view kUnfinishedKey = "interrupted_convert";

struct IndexFile {
  WeightMap weight_map;
  bool is_unfinished = false;
};

IndexFile read_index_file(const Source& index) {
  IndexFile file;
  bool found = false;
  walk_json(index, 0, index.size(), "the shard index", [&](const JsonEvent& event) {
    if (event.path.empty()) return;
    const bool is_unfinished = event.path[0] == kUnfinishedKey;
    if (!is_unfinished && event.path[0] != "weight_map") return;
    if (event.path.size() == 1) {
      found = event.type == (is_unfinished ? JsonEvent::Type::array : JsonEvent::Type::object);
      file.is_unfinished |= is_unfinished;
    } else if (event.type == JsonEvent::Type::string) {
      file.weight_map.emplace_back(event.path[1], event.text);
    } else {
      corrupt("the shard of tensor {} is not a file name", quote(event.path[1]));
    }
  });
  if (!found) corrupt("this is JSON, but no checkpoint: a shard index has a \"weight_map\" object");
  return file;
}

}  // namespace

WeightMap read_weight_map(const Source& index) {
  IndexFile file = read_index_file(index);
  if (file.is_unfinished) {
    corrupt("incomplete: a convert was interrupted while it replaced these shards; run it again");
  }
  return std::move(file.weight_map);
}

std::string index_text(const WeightMap& weight_map, std::uint64_t total_bytes) {
  std::vector<std::string> lines;
  lines.reserve(weight_map.size());
  for (const auto& [tensor, shard] : weight_map) {
    lines.push_back(fmt::format("\n    {}: {}", json_string(tensor), json_string(shard)));
  }
  return fmt::format(
      "{{\n  \"metadata\": {{\"total_size\": {}}},\n  \"weight_map\": {{{}\n  }}\n}}\n",
      total_bytes, fmt::join(lines, ","));
}

std::string unfinished_index_text(const std::vector<std::string>& shards) {
  std::vector<std::string> lines;
  lines.reserve(shards.size());
  for (const std::string& shard : shards) lines.push_back("\n    " + json_string(shard));
  return fmt::format("{{\n  \"{}\": [{}\n  ]\n}}\n", kUnfinishedKey, fmt::join(lines, ","));
}

std::vector<std::string> read_shard_names(const Source& index) {
  std::vector<std::string> names;
  for (auto& [tensor, shard] : read_index_file(index).weight_map) {
    if (names.empty() || names.back() != shard) names.push_back(std::move(shard));
  }
  return names;
}

}  // namespace tensorlift
