#include "formats/sharded/index_file.h"

#include <fmt/ranges.h>

#include <optional>

#include "base/fail.h"
#include "formats/json.h"

namespace tensorlift {
namespace {

constexpr std::string_view kUnfinishedKey = "interrupted_convert";

constexpr std::string_view kRenamesKey = "renames_left";

struct AnyIndex : IndexFile {
  bool is_unfinished = false;
  bool has_renames = false;
};

void take_note(const JsonEvent& event, IndexNotes& notes) {
  if (event.path.size() != 2 || event.path[1] == "total_size") return;
  if (event.type == JsonEvent::Type::string) {
    notes.emplace_back(event.path[1], json_string(event.text));
  } else if (event.type == JsonEvent::Type::count) {
    notes.emplace_back(event.path[1], std::to_string(event.count));
  }
}

std::string pair_lines(const std::vector<std::pair<std::string, std::string>>& pairs) {
  std::string lines;
  for (const auto& [key, value] : pairs) {
    lines += fmt::format("{}\n    {}: {}", lines.empty() ? "" : ",", json_string(key),
                         json_string(value));
  }
  return lines;
}

AnyIndex read_index_file(const Source& index) {
  AnyIndex file;
  bool found = false;
  walk_json(index, 0, index.size(), "the shard index", [&](const JsonEvent& event) {
    if (event.path.empty()) return;
    if (event.path[0] == "metadata") take_note(event, file.notes);
    file.has_renames |= event.path[0] == kRenamesKey;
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

IndexFile read_index(const Source& index) {
  AnyIndex file = read_index_file(index);
  if (file.is_unfinished) {
    corrupt("incomplete: a convert was interrupted while it replaced these shards; {}",
            file.has_renames
                ? fmt::format("to finish it, rename those of the files under {} in this index "
                              "that are still there, in that order",
                              quote(kRenamesKey))
                : "run it again");
  }
  return {std::move(file.weight_map), std::move(file.notes)};
}

std::string index_text(const IndexFile& index, std::uint64_t total_bytes) {
  std::string notes;
  for (const auto& [key, value] : index.notes) {
    notes += fmt::format(", {}: {}", json_string(key), value);
  }
  return fmt::format(
      "{{\n  \"metadata\": {{\"total_size\": {}{}}},\n  \"weight_map\": {{{}\n  }}\n}}\n",
      total_bytes, notes, pair_lines(index.weight_map));
}

std::string unfinished_index_text(const std::vector<std::string>& shards, const Renames& renames) {
  std::vector<std::string> lines;
  lines.reserve(shards.size());
  for (const std::string& shard : shards) lines.push_back("\n    " + json_string(shard));
  const std::string rest =
      renames.empty() ? ""
                      : fmt::format(",\n  \"{}\": {{{}\n  }}", kRenamesKey, pair_lines(renames));
  return fmt::format("{{\n  \"{}\": [{}\n  ]{}\n}}\n", kUnfinishedKey, fmt::join(lines, ","), rest);
}

std::vector<std::string> read_shard_names(const Source& index) {
  std::vector<std::string> names;
  for (auto& [tensor, shard] : read_index_file(index).weight_map) {
    if (names.empty() || names.back() != shard) names.push_back(std::move(shard));
  }
  return names;
}

}  // namespace tensorlift
