#include "convert/convert.h"

#include <algorithm>

#include "api/output_checkpoint.h"
#include "convert/writers.h"
#include "formats/sharded/index_file.h"
#include "plan/plan.h"
#include "platform/path.h"

namespace tensorlift {
namespace {

using Shard = std::span<const Output>;

std::string lost_values(const std::vector<std::string>& names) {
  return names[0].empty() ? "all but its tensors" : "values in " + quote_list(names);
}

// For a conversion that takes the place of its own source.
void refuse_to_drop_values(const Manifest& manifest, const Choice& choice, bool keeps_values) {
  std::string lost;
  if (manifest.format == Format::legacy && manifest.end_offset < manifest.sources.at(0)->size()) {
    lost = "all that follows its first checkpoint";
  } else if (manifest.format > Format::sharded ||
             (keeps_values && manifest.format == Format::torchscript)) {
    lost = fmt::format("what only the {} format holds", to_string(manifest.format));
  } else if (keeps_values && !manifest.metadata.empty() &&
             manifest.metadata != decltype(manifest.metadata){{"format", "pt"}}) {
    lost = "its metadata";
  } else if (const auto names = choice.lost_by_flattening(true); !keeps_values && !names.empty()) {
    lost = lost_values(names);
  } else {
    return;
  }
  fail(ErrorKind::invalid_argument,
       "converting it onto itself would drop {}; write to another name", lost);
}

std::vector<Shard> split(std::span<const Output> outputs, std::uint64_t max_bytes) {
  std::vector<Shard> shards{outputs.first(0)};
  std::uint64_t used = 0;
  for (const Output& output : outputs) {
    if (max_bytes != 0 && !shards.back().empty() && used + output.array.size_bytes() > max_bytes) {
      shards.emplace_back(&output, 0);
      used = 0;
    }
    shards.back() = {shards.back().data(), shards.back().size() + 1};
    used = checked_add(used, output.array.size_bytes());
  }
  return shards;
}

// A flat dict of the tensors, as a shard is.
std::pair<PickleRoot, Selection> flat(const Manifest& manifest, Shard shard) {
  PickleRoot root;
  std::vector<NodeId> nodes;
  for (const Output& output : shard) {
    root.items.emplace_back(output.array.name, output.node);
    nodes.push_back(output.node);
  }
  return {std::move(root), select_values(manifest, nodes)};
}

}  // namespace

Converted convert_manifest(const Manifest& manifest, const std::filesystem::path& path,
                           const ConvertOptions& options) {
  check_host_budget(options.transfer.host_budget);
  const bool to_torch = options.format == Format::zip;
  if (!to_torch && options.format != Format::safetensors) {
    fail(ErrorKind::invalid_argument, "the {} format cannot be written", to_string(options.format));
  }
  const Choice choice(manifest, options);
  const std::vector<Output> outputs = choice.tensors(!to_torch || options.max_shard_bytes != 0);
  const std::vector<Shard> shards = split(outputs, options.max_shard_bytes);
  const bool is_whole = to_torch && shards.size() == 1;
  if (const auto lost = choice.lost_by_flattening(false);
      to_torch && !is_whole && manifest.format != Format::torchscript && !lost.empty()) {
    fail(ErrorKind::invalid_argument,
         "shards hold only tensors, and would drop {}; choose by key, or drop them",
         lost_values(lost));
  }
  OutputCheckpoint checkpoint(path, shards.size());
  const bool is_in_place = checkpoint.overwrites(manifest);
  if (is_in_place) refuse_to_drop_values(manifest, choice, is_whole && options.key.empty());
  if (shards.size() > 1 || (is_in_place && !(options.key.empty() && options.drop.empty()))) {
    checkpoint.refuse_to_break_links();
  }
  const auto write = [&](std::size_t i, const std::filesystem::path& name) {
    const OutputFile& file = checkpoint.add_shard();
    if (!to_torch) return write_as_safetensors(manifest, shards[i], file, name, options);
    const auto [root, selection] = is_whole ? choice.whole() : flat(manifest, shards[i]);
    return write_as_torch(manifest, root, selection, file, options);
  };

  Converted converted{.files = checkpoint.files(), .tensors = outputs.size()};
  IndexFile index{.weight_map = {}, .notes = is_in_place ? manifest.index_notes : IndexNotes()};
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::filesystem::path& file = converted.files[i];
    for (std::string& name : write(i, file)) {
      if (std::ranges::count(converted.overflowed, name) == 0)
        converted.overflowed.push_back(std::move(name));
    }
    for (const Output& output : shards[i]) {
      converted.size_bytes += output.array.size_bytes();
      index.weight_map.emplace_back(output.array.name, path_text(file.filename()));
    }
  }
  converted.removed = checkpoint.commit(
      shards.size() > 1 ? index_text(index, converted.size_bytes) : "", is_in_place);
  return converted;
}

}  // namespace tensorlift
