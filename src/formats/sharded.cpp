// A JSON index whose `weight_map` says which of its sibling files holds each tensor.
#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "base/limits.h"
#include "base/path.h"
#include "base/text.h"
#include "formats/arrays.h"
#include "formats/json.h"
#include "formats/readers.h"

namespace tensorlift {
namespace {

namespace fs = std::filesystem;
using pickle::Item;

using WeightMap = std::vector<std::pair<std::string, std::string>>;

struct Shard {
  std::vector<std::string> names;  // In the shard's order.
  std::unordered_map<std::string, Item> items;
};

WeightMap read_weight_map(const Source& index) {
  WeightMap map;
  bool found = false;
  walk_json(index, 0, index.size(), "the shard index", [&](const JsonEvent& event) {
    if (event.path.empty() || event.path[0] != "weight_map") return;
    if (event.path.size() == 1) {
      found = event.type == JsonEvent::Type::object;
    } else if (event.type == JsonEvent::Type::string) {
      map.emplace_back(event.path[1], event.text);
    } else {
      corrupt("the shard of tensor {} is not a file name", quote(event.path[1]));
    }
  });
  if (!found) corrupt("this is JSON, but no checkpoint: a shard index has a \"weight_map\" object");
  return map;
}

// The name is checked, not where it leads: the Hugging Face cache links each file to a blob
// outside its folder.
std::string relative_shard_path(const std::string& name) {
  const fs::path path = path_from_text(name);
  if (path.has_root_path() || std::find(path.begin(), path.end(), "..") != path.end() ||
      name.find('\0') != std::string::npos) {
    fail(ErrorKind::refused, "the index names the shard {}, which is outside its folder",
         quote(name));
  }
  const std::u8string normal = path.lexically_normal().generic_u8string();
  return {normal.begin(), normal.end()};
}

Shard read_shard(Manifest& manifest, const std::shared_ptr<Source>& source,
                 const OpenOptions& options) {
  read_single(manifest, source, options);
  Shard shard;
  for (const Item& item : manifest.graph.items(manifest.root)) {
    const auto name = item.key == kNone ? std::nullopt : manifest.graph.as_string(item.key);
    if (!name) corrupt("the shard {} is not a dict of named tensors", quote(source->name()));
    shard.names.emplace_back(*name);
    shard.items.insert_or_assign(shard.names.back(), item);
  }
  return shard;
}

}  // namespace

bool looks_like_json(std::string_view head) {
  if (head.starts_with("\xef\xbb\xbf")) head.remove_prefix(3);
  return trim(head).starts_with('{');
}

void read_sharded(Manifest& manifest, const Source& index, const OpenSibling& open_sibling,
                  const OpenOptions& options) {
  const WeightMap weight_map = read_weight_map(index);
  std::map<std::string, std::string> paths;
  std::map<std::string, std::shared_ptr<Source>> sources;
  for (const auto& [tensor, file] : weight_map) {
    if (!paths.contains(file)) paths[file] = relative_shard_path(file);
    if (paths.size() > limits::kShards) {
      fail(ErrorKind::limit, "the index is over the limit of {} shards", limits::kShards);
    }
  }
  for (const auto& [tensor, file] : weight_map) {
    std::shared_ptr<Source>& source = sources[paths[file]];
    if (!source) source = open_sibling(paths[file]);
    if (!source) {
      corrupt("the shard {}, which holds tensor {}, is missing; download it into the same folder",
              quote(file), quote(tensor));
    }
  }
  std::map<std::string, Shard> shards;
  for (const auto& [path, source] : sources) shards[path] = read_shard(manifest, source, options);
  std::unordered_map<std::string_view, const Shard*> shard_of_file;
  for (const auto& [file, path] : paths) shard_of_file[file] = &shards[path];

  std::vector<NodeId> merged;
  std::unordered_set<std::string_view> taken;
  const auto take = [&](const std::string& name, const Item& item) {
    if (taken.insert(name).second) merged.insert(merged.end(), {item.key, item.value});
  };
  for (const auto& [tensor, file] : weight_map) {
    const auto& items = shard_of_file[file]->items;
    const auto found = items.find(tensor);
    if (found == items.end()) {
      corrupt("tensor {} is missing from {}, where the index puts it", quote(tensor), quote(file));
    }
    take(tensor, found->second);
  }
  // What the index leaves out is still part of the checkpoint.
  for (const auto& [path, shard] : shards) {
    for (const std::string& name : shard.names) take(name, shard.items.at(name));
  }
  manifest.format = Format::sharded;
  set_root_dict(manifest, merged);
}

}  // namespace tensorlift
