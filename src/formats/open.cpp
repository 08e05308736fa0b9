#include "formats/open.h"

#include <algorithm>

#include "base/fail.h"
#include "formats/diagnosis.h"
#include "formats/readers.h"
#include "platform/path.h"

namespace tensorlift {
namespace {

namespace fs = std::filesystem;

std::shared_ptr<const Manifest> read_manifest(const std::shared_ptr<Source>& source,
                                              const OpenSibling* opener,
                                              const OpenOptions& options) {
  if (!source) fail(ErrorKind::invalid_argument, "the source is null");
  auto manifest = std::make_shared<Manifest>();
  manifest->name = source->name();
  read_checkpoint({*manifest, source, options, opener});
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

std::shared_ptr<const Manifest> open_manifest(const std::shared_ptr<Source>& source,
                                              const OpenOptions& options) {
  return read_manifest(source, nullptr, options);
}

std::shared_ptr<const Manifest> open_manifest(const std::shared_ptr<Source>& source,
                                              const OpenSibling& open_sibling,
                                              const OpenOptions& options) {
  return read_manifest(source, &open_sibling, options);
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
