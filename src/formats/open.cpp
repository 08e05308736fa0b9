#include "formats/open.h"

#include <algorithm>
#include <array>

#include "base/path.h"
#include "formats/diagnosis.h"
#include "formats/readers.h"
#include "source/cursor.h"

namespace tensorlift {
namespace {

namespace fs = std::filesystem;

std::string read_head(const Source& source) {
  return read_range(source, 0, std::min<std::uint64_t>(source.size(), kHeadBytes), "the file");
}

bool is_index(std::string_view head) {
  return looks_like_json(head) && !looks_like_safetensors(head) && head.size() > 8 &&
         head[7] != '\0';
}

std::shared_ptr<Manifest> manifest_for(const Source& source) {
  auto manifest = std::make_shared<Manifest>();
  manifest->name = source.name();
  return manifest;
}

}  // namespace

std::string choose_checkpoint(const std::vector<std::string>& names) {
  std::vector<std::string> indexes;
  std::vector<std::string> files;
  for (const std::string& name : names) {
    if (name.starts_with('.')) continue;
    if (name.ends_with(".index.json")) indexes.push_back(name);
    if (has_checkpoint_suffix(name)) files.push_back(name);
  }
  for (const char* name : {"model.safetensors.index.json", "model.safetensors",
                           "pytorch_model.bin.index.json", "pytorch_model.bin"}) {
    if (std::ranges::count(indexes, name) + std::ranges::count(files, name) != 0) {
      return name;
    }
  }
  std::vector<std::string>& candidates = indexes.empty() ? files : indexes;
  if (candidates.empty()) {
    fail(ErrorKind::invalid_argument, "the folder holds no shard index and no checkpoint");
  }
  std::ranges::sort(candidates);
  if (candidates.size() > 1) {
    fail(ErrorKind::invalid_argument, "the folder holds several checkpoints; name one of {}",
         quote_list(candidates));
  }
  if (indexes.empty() && candidates[0].find("-of-0") != std::string::npos) {
    corrupt("the folder holds the shard {}, but its index is missing", quote(candidates[0]));
  }
  return candidates[0];
}

void read_single(Manifest& manifest, const std::shared_ptr<Source>& source,
                 const OpenOptions& options) {
  manifest.sources.push_back(source);
  naming_file(source->name(), [&] {
    const std::string head = read_head(*source);
    if (looks_like_safetensors(head)) return read_safetensors(manifest, *source);
    if (head.starts_with(kZipSignature)) return read_zip(manifest, *source, options);
    if (looks_like_legacy(head)) return read_legacy(manifest, *source);
    if (looks_like_tar(head)) return read_tar(manifest, *source);
    if (is_index(head)) {
      fail(ErrorKind::unsupported,
           "this is JSON, not a checkpoint; if it is a shard index, open it by its path");
    }
    diagnose_unknown(*source, head);
  });
}

std::shared_ptr<const Manifest> open_manifest(const std::shared_ptr<Source>& source,
                                              const OpenOptions& options) {
  if (!source) fail(ErrorKind::invalid_argument, "the source is null");
  auto manifest = manifest_for(*source);
  read_single(*manifest, source, options);
  return manifest;
}

std::shared_ptr<const Manifest> open_manifest(const std::shared_ptr<Source>& source,
                                              const OpenSibling& open_sibling,
                                              const OpenOptions& options) {
  return naming_file(source->name(), [&]() -> std::shared_ptr<const Manifest> {
    if (!is_index(read_head(*source))) return open_manifest(source, options);
    auto manifest = manifest_for(*source);
    read_sharded(*manifest, *source, open_sibling, options);
    return manifest;
  });
}

std::shared_ptr<const Manifest> open_manifest(const fs::path& path, const OpenOptions& options) {
  fs::path file = path;
  if (kind_of(path) == PathKind::folder) {
    file /= path_from_text(
        naming_file(path_text(path), [&] { return choose_checkpoint(list_folder(path)); }));
  }
  const auto open_sibling = [&](const std::string& name) {
    const fs::path sibling = file.parent_path() / path_from_text(name).make_preferred();
    return kind_of(sibling) == PathKind::file ? open_file(sibling) : nullptr;
  };
  return open_manifest(open_file(file), open_sibling, options);
}

}  // namespace tensorlift
