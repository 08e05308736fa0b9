#include "formats/folder.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "formats/context.h"
#include "formats/diagnosis.h"
#include "formats/json.h"
#include "formats/sharded/names.h"
#include "formats/zero/reader.h"
#include "platform/path.h"

namespace tensorlift {
namespace {

// transformers tries the single file first, and diffusers the index.
constexpr auto kStandardNames = std::to_array<std::string_view>({
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
});

using Names = std::set<std::string, std::less<>>;

// The file of each checkpoint, by the name that it would have as a single file.
using Candidates = std::map<std::string, std::string>;

std::optional<std::string> find_standard(const Names& names, std::string_view variant) {
  for (const std::string_view standard : kStandardNames) {
    if (std::string name = add_variant(standard, variant); names.contains(name)) return name;
    if (const auto whole = name_behind_index(standard)) {  // diffusers' older spelling.
      std::string name = add_variant(*whole, variant) + ".index.json";
      if (names.contains(name)) return name;
    }
  }
  return std::nullopt;
}

// The file through which to open a distributed checkpoint. Any other is only a piece of the model.
std::optional<std::string> find_distributed(const Names& names) {
  const bool has_pieces = std::ranges::any_of(names, is_distributed_piece);
  if (names.contains(".metadata") && (has_pieces || names.contains("common.pt")))
    return ".metadata";
  for (const std::string& name : names) {
    if (is_zero_share(name) || (name.starts_with("__") && name.ends_with(".metadata"))) return name;
  }
  if (has_pieces) {
    corrupt(
        "the folder is a distributed checkpoint without its .metadata, which is hidden, and so "
        "easily left behind; torch also writes it last");
  }
  for (const std::string& name : names) {
    if (contains(name, "zero_pp_rank_") && name.ends_with("_states.pt")) {
      corrupt(
          "the folder is a checkpoint of DeepSpeed ZeRO, but its *_optim_states.pt are missing");
    }
  }
  return std::nullopt;
}

// These count only where the folder has no other checkpoint.
std::string find_other(const Names& names) {
  Candidates found;
  for (const std::string& name : names) {
    if (name.starts_with('.') || !(name.ends_with(".gguf") || name.ends_with(".pt2"))) continue;
    found.try_emplace(name_behind_shard(name).value_or(name), name);
  }
  if (found.size() == 1) return found.begin()->second;
  std::vector<std::string> files;
  for (const auto& [whole, file] : found) files.push_back(file);
  if (!files.empty()) {
    fail(ErrorKind::invalid_argument, "the folder holds several checkpoints; name one of {}",
         quote_list(files));
  }
  if (names.contains(".metadata")) return ".metadata";
  fail(ErrorKind::invalid_argument, "the folder holds no shard index and no checkpoint");
}

// DeepSpeed keeps each step in a folder, and the newest one's name in a file beside those.
std::optional<std::string> find_latest_step(const std::filesystem::path& folder) {
  if (kind_of(folder / "latest") != PathKind::file) return std::nullopt;
  const auto file = open_file(folder / "latest");
  const auto step = path_inside_folder(std::string(trim(read_tail(*file, limits::kKeyBytes))));
  if (!step || step->empty() || kind_of(folder / path_from_text(*step)) != PathKind::folder)
    return std::nullopt;
  return *step + "/" + choose_checkpoint(list_folder(folder / path_from_text(*step)), "");
}

std::string choose_on_disk(const std::filesystem::path& folder, std::string_view variant) {
  try {
    return choose_checkpoint(list_folder(folder), variant);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::invalid_argument || !variant.empty()) throw;
    if (auto file = find_latest_step(folder)) return std::move(*file);
    throw;
  }
}

bool looks_like_shard(const std::string& name) {
  return has_checkpoint_suffix(name) && (name_behind_shard(name) || contains(name, "-of-0"));
}

Candidates list_candidates(const Names& names) {
  Candidates candidates;
  for (const std::string& name : names) {
    if (name.starts_with('.') || looks_like_shard(name)) continue;
    if (const auto whole = name_behind_index(name)) {
      candidates.try_emplace(*whole, name);
    } else if (has_checkpoint_suffix(name)) {
      candidates[name] = name;
    }
  }
  return candidates;
}

std::vector<std::string> files_of(const Candidates& candidates) {
  std::vector<std::string> files;
  for (const auto& [whole, file] : candidates) files.push_back(file);
  return files;
}

Candidates of_variant(const Candidates& all, std::string_view variant) {
  Candidates chosen = all;
  std::erase_if(chosen,
                [&](const auto& one) { return split_variant(one.first).variant != variant; });
  if (chosen.empty() && !all.empty()) {
    fail(ErrorKind::invalid_argument, "the folder holds no variant {}, only {}", quote(variant),
         quote_list(files_of(all)));
  }
  return chosen;
}

// A variant counts only where the folder lacks the plain checkpoint.
Candidates without_variants(const Candidates& all) {
  Candidates chosen = all;
  std::erase_if(chosen, [&](const auto& one) {
    const VariantName name = split_variant(one.first);
    return !name.variant.empty() && all.contains(name.plain);
  });
  return chosen;
}

// Beside an index, a file of an unrelated name is a shard, an optimizer's state or the like.
void prefer_indexed(Candidates& candidates, const Names& names) {
  Names indexed;
  for (const std::string& name : names) {
    const auto whole = name_behind_index(name);
    if (whole && candidates.contains(*whole)) indexed.insert(split_variant(*whole).plain);
  }
  if (indexed.empty()) return;
  std::erase_if(candidates,
                [&](const auto& one) { return !indexed.contains(split_variant(one.first).plain); });
}

}  // namespace

std::string configured_name(const std::filesystem::path& folder) {
  const std::filesystem::path config = folder / "config.json";
  std::string name;
  if (kind_of(config) != PathKind::file) return name;
  try {
    const auto source = open_file(config);
    walk_json(*source, 0, source->size(), "config.json", [&](const JsonEvent& event) {
      if (event.path.size() == 1 && event.path[0] == "transformers_weights") name = event.text;
    });
  } catch (const Error&) {
    return name;  // It may be another program's, or hold Python's `Infinity`.
  }
  return name;
}

std::string choose_checkpoint(const std::vector<std::string>& names, std::string_view variant) {
  const Names sorted(names.begin(), names.end());
  if (auto standard = find_standard(sorted, variant)) return std::move(*standard);
  if (auto distributed = find_distributed(sorted)) return std::move(*distributed);
  const Candidates all = list_candidates(sorted);
  Candidates candidates = variant.empty() ? without_variants(all) : of_variant(all, variant);
  prefer_indexed(candidates, sorted);
  if (candidates.size() > 1) {
    fail(ErrorKind::invalid_argument,
         "the folder holds several checkpoints; name one of {}, or its variant",
         quote_list(files_of(candidates)));
  }
  const bool is_indexed = !candidates.empty() && std::ranges::any_of(sorted, [&](const auto& name) {
    return name_behind_index(name) == candidates.begin()->first;
  });
  for (const std::string& name : sorted) {
    if (is_indexed || name.starts_with('.') || !looks_like_shard(name)) continue;
    // Shards of another variant, or that a single file has replaced, say nothing of that file.
    const auto whole = name_behind_shard(name);
    if (!candidates.empty() && whole &&
        split_variant(*whole).plain == split_variant(candidates.begin()->first).plain) {
      continue;
    }
    if (name.starts_with("shard-") && contains(name, "-model-")) {
      fail(ErrorKind::unsupported,
           "the folder holds the ranks' parts from HuggingFaceStorageWriter; join them with "
           "torch's consolidate_safetensors_files");
    }
    corrupt("the folder holds the shard {}, but its index is missing", quote(name));
  }
  return candidates.empty() ? find_other(sorted) : candidates.begin()->second;
}

std::filesystem::path find_checkpoint(const std::filesystem::path& folder,
                                      std::string_view variant) {
  return folder / path_from_text(naming_file(path_text(folder), [&] {
           const std::string named = variant.empty() ? configured_name(folder) : "";
           if (named.empty()) return choose_on_disk(folder, variant);
           if (auto inside = path_inside_folder(named)) return std::move(*inside);
           fail(ErrorKind::refused, "config.json names {}, which is outside its folder",
                quote(named));
         }));
}

bool is_standard_name(std::string_view name) {
  return std::ranges::count(kStandardNames, name) != 0;
}

}  // namespace tensorlift
