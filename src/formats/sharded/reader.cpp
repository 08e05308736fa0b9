#include "formats/sharded/reader.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "base/limits.h"
#include "base/text.h"
#include "formats/readers.h"
#include "formats/sharded/index_file.h"
#include "manifest/arrays.h"

namespace tensorlift {
namespace {

using pickle::Item;

struct Shard {
  std::vector<std::string> names;  // In the shard's order.
  std::unordered_map<std::string, Item> items;
};

std::string relative_shard_path(const std::string& name) {
  std::optional<std::string> path = path_inside_folder(name);
  if (!path) {
    fail(ErrorKind::refused, "the index names the shard {}, which is outside its folder",
         quote(name));
  }
  return std::move(*path);
}

Shard read_shard(const ReadContext& context) {
  read_checkpoint(context);
  const Manifest& manifest = context.manifest;
  Shard shard;
  for (const Item& item : manifest.graph.items(manifest.root)) {
    const auto name = item.key == kNone ? std::nullopt : manifest.graph.as_string(item.key);
    if (!name)
      corrupt("the shard {} is not a dict of named tensors", quote(context.source->name()));
    shard.names.emplace_back(*name);
    shard.items.insert_or_assign(shard.names.back(), item);
  }
  return shard;
}

}  // namespace

bool looks_like_sharded(std::string_view head) {
  // A zero there ends a safetensors length, whose first byte may be a brace.
  if (head.size() <= 8 || head[7] == '\0') return false;
  if (head.starts_with("\xef\xbb\xbf")) head.remove_prefix(3);
  return trim(head).starts_with('{');
}

void read_sharded(const ReadContext& context) {
  if (!context.has_siblings() || context.is_shard) {
    fail(ErrorKind::unsupported,
         "this is JSON, not a checkpoint; if it is a shard index, open it by its path");
  }
  Manifest& manifest = context.manifest;
  std::erase(manifest.sources, context.source);  // It holds no data, so it need not stay open.
  IndexFile index = read_index(*context.source);
  manifest.index_notes = std::move(index.notes);
  const WeightMap& weight_map = index.weight_map;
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
    if (!source) source = context.open_sibling(paths[file]);
    if (!source) {
      corrupt("the shard {}, which holds tensor {}, is missing; download it into the same folder",
              quote(file), quote(tensor));
    }
  }
  std::map<std::string, Shard> shards;
  for (const auto& [path, source] : sources) {
    shards[path] = read_shard(context.for_shard(path, source));
  }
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
