#include "formats/open.h"

#include <cerrno>

#include "base/fail.h"
#include "formats/folder.h"
#include "formats/readers.h"
#include "platform/path.h"
#include "sink/output_file.h"
#include "source/file_source.h"

namespace tensorlift {
namespace {

namespace fs = std::filesystem;

std::shared_ptr<const Manifest> read_manifest(const std::shared_ptr<Source>& source,
                                              const OpenSibling* opener, const OpenOptions& options,
                                              bool is_of_folder) {
  if (!source) fail(ErrorKind::invalid_argument, "the source is null");
  if (!options.variant.empty()) {
    throw Error(ErrorKind::invalid_argument,
                "a variant chooses among the files of a folder, and this is no folder")
        .in_file(source->name());
  }
  auto manifest = std::make_shared<Manifest>();
  manifest->name = source->name();
  read_checkpoint({.manifest = *manifest,
                   .source = source,
                   .options = options,
                   .opener = opener,
                   .is_of_folder = is_of_folder});
  return manifest;
}

// As a path, a URL may have lost one of its slashes. One letter before the colon is a drive.
bool looks_like_url(std::string_view text) {
  const std::size_t colon = text.find(":/");
  return colon != std::string_view::npos && colon > 1 && colon < text.find_first_of("/\\");
}

}  // namespace

std::shared_ptr<const Manifest> open_manifest(const std::shared_ptr<Source>& source,
                                              const OpenOptions& options) {
  return read_manifest(source, nullptr, options, false);
}

std::shared_ptr<const Manifest> open_manifest(const std::shared_ptr<Source>& source,
                                              const OpenSibling& open_sibling,
                                              const OpenOptions& options, bool is_of_folder) {
  return read_manifest(source, &open_sibling, options, is_of_folder);
}

std::shared_ptr<const Manifest> open_manifest(const fs::path& path, const OpenOptions& options) {
  const PathKind kind = kind_of(path);
  if (kind == PathKind::other && looks_like_url(path_text(path))) {
    // It is not repeated, since it may hold credentials.
    throw Error(
        ErrorKind::io,
        "no such file, and the name looks like a URL; only the Python package reads those, "
        "from a str that starts with its scheme, such as https://; its command is `python -m "
        "tensorlift inspect URL`",
        ENOENT);
  }
  const bool is_folder = kind == PathKind::folder;
  const fs::path file = is_folder ? find_checkpoint(path, options.variant) : path;
  bool has_shards = false;
  const auto open_sibling = [&](const std::string& name) {
    has_shards = true;
    const fs::path sibling = file.parent_path() / path_from_text(name).make_preferred();
    return kind_of(sibling) == PathKind::file ? open_shard(sibling) : nullptr;
  };
  OpenOptions of_file = options;
  if (is_folder) of_file.variant.clear();
  const std::optional<FileId> identity = identify_file(file);
  const std::shared_ptr<Source> source = open_file(file);  // While open, it keeps its identity.
  auto manifest = open_manifest(source, open_sibling, of_file, is_folder);
  // A convert replaces the index before any shard.
  if (has_shards && identify_file(file) != identity) {
    throw Error(ErrorKind::corrupt, "the checkpoint was replaced while it was opened; try again")
        .in_file(source->name());
  }
  return manifest;
}

}  // namespace tensorlift
