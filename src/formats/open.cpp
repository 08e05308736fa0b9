#include "formats/open.h"

#include "base/fail.h"
#include "formats/folder.h"
#include "formats/readers.h"
#include "platform/path.h"
#include "source/file_source.h"

namespace tensorlift {
namespace {

namespace fs = std::filesystem;

std::shared_ptr<const Manifest> read_manifest(const std::shared_ptr<Source>& source,
                                              const OpenSibling* opener,
                                              const OpenOptions& options) {
  if (!source) fail(ErrorKind::invalid_argument, "the source is null");
  if (!options.variant.empty()) {
    throw Error(ErrorKind::invalid_argument,
                "a variant chooses among the files of a folder, and this is no folder")
        .in_file(source->name());
  }
  auto manifest = std::make_shared<Manifest>();
  manifest->name = source->name();
  read_checkpoint({*manifest, source, options, opener});
  return manifest;
}

}  // namespace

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
  const bool is_folder = kind_of(path) == PathKind::folder;
  const fs::path file = is_folder ? find_checkpoint(path, options.variant) : path;
  const auto open_sibling = [&](const std::string& name) {
    const fs::path sibling = file.parent_path() / path_from_text(name).make_preferred();
    return kind_of(sibling) == PathKind::file ? open_shard(sibling) : nullptr;
  };
  OpenOptions of_file = options;
  if (is_folder) of_file.variant.clear();
  return open_manifest(open_file(file), open_sibling, of_file);
}

}  // namespace tensorlift
