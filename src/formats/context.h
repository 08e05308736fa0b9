// What every reader is given.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "manifest/manifest.h"

namespace tensorlift {

// Opens a file by its path from the checkpoint's folder, with forward slashes. Null if absent.
using OpenSibling = std::function<std::shared_ptr<Source>(const std::string& name)>;

// For one thread, during one read. It borrows all but the source.
struct ReadContext {
  Manifest& manifest;
  std::shared_ptr<Source> source;
  const OpenOptions& options;
  const OpenSibling* opener = nullptr;  // Null for a source that is in no folder, such as memory.
  std::string folder{};  // From the opener's folder to the source's: empty, or ends in a slash.
  bool is_shard = false;
  bool is_of_folder = false;  // The caller named the folder, and the source was chosen from it.

  bool has_siblings() const { return opener != nullptr; }

  // The file of this name in the source's folder or below it, or null if there is none. Throws
  // `refused` for a name that leaves the folder. A reader whose extents lie in the file adds it to
  // `manifest.sources`.
  std::shared_ptr<Source> open_sibling(const std::string& name) const;

  // The same, which the manifest then keeps.
  const Source* keep_sibling(const std::string& name) const;

  // The source's own, without its folder.
  std::string file_name() const;

  // For reading the sibling at `path`, as `path_inside_folder` gives it, into the same manifest.
  ReadContext for_shard(const std::string& path, std::shared_ptr<Source> shard) const;
};

// `name` in its shortest form, with forward slashes; or nothing, if it leaves its folder.
std::optional<std::string> path_inside_folder(const std::string& name);

}  // namespace tensorlift
