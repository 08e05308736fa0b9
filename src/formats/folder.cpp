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

// Any one file of these is a sound checkpoint, but only a piece of the model.
void refuse_distributed(const Names& names) {
  for (const std::string& name : names) {
    if (is_distributed_piece(name) || (name == ".metadata" && names.contains("common.pt"))) {
      diagnose_distributed("the folder is");
    }
    if (contains(name, "zero_pp_rank_") && name.ends_with("_states.pt")) {
      fail(ErrorKind::unsupported,
           "the folder is a distributed checkpoint of DeepSpeed ZeRO, which cannot be read yet; "
           "join it with its zero_to_fp32.py");
    }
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
  refuse_distributed(sorted);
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
    corrupt("the folder holds the shard {}, but its index is missing", quote(name));
  }
  if (!candidates.empty()) return candidates.begin()->second;
  for (const std::string& name : sorted) {
    if (name.ends_with(".pt2")) return name;  // For its reader to say what it is.
  }
  fail(ErrorKind::invalid_argument, "the folder holds no shard index and no checkpoint");
}

std::filesystem::path find_checkpoint(const std::filesystem::path& folder,
                                      std::string_view variant) {
  return folder / path_from_text(naming_file(path_text(folder), [&] {
           const std::string named = variant.empty() ? configured_name(folder) : "";
           if (named.empty()) return choose_checkpoint(list_folder(folder), variant);
           if (auto inside = path_inside_folder(named)) return std::move(*inside);
           fail(ErrorKind::refused, "config.json names {}, which is outside its folder",
                quote(named));
         }));
}

bool is_standard_name(std::string_view name) {
  return std::ranges::count(kStandardNames, name) != 0;
}

}  // namespace tensorlift
