#include "formats/context.h"

#include <algorithm>
#include <filesystem>

#include "base/fail.h"
#include "platform/path.h"

namespace tensorlift {

std::shared_ptr<Source> ReadContext::open_sibling(const std::string& name) const {
  const std::optional<std::string> path = path_inside_folder(name);
  if (!path) fail(ErrorKind::refused, "it names {}, which is outside its folder", quote(name));
  return has_siblings() ? (*opener)(folder + *path) : nullptr;
}

const Source* ReadContext::keep_sibling(const std::string& name) const {
  std::shared_ptr<Source> sibling = open_sibling(name);
  return sibling ? manifest.sources.emplace_back(std::move(sibling)).get() : nullptr;
}

std::string ReadContext::file_name() const {
  return path_text(path_from_text(source->name()).filename());
}

ReadContext ReadContext::for_shard(const std::string& path, std::shared_ptr<Source> shard) const {
  return {.manifest = manifest,
          .source = std::move(shard),
          .options = options,
          .opener = opener,
          .folder = folder + path.substr(0, path.rfind('/') + 1),
          .is_shard = true};
}

// The name is checked, not where it leads: the Hugging Face cache links each file to a blob
// outside its folder.
std::optional<std::string> path_inside_folder(const std::string& name) {
  const std::filesystem::path path = path_from_text(name);
  if (path.has_root_path() || std::find(path.begin(), path.end(), "..") != path.end() ||
      name.find('\0') != std::string::npos) {
    return std::nullopt;
  }
  const std::u8string normal = path.lexically_normal().generic_u8string();
  return std::string(normal.begin(), normal.end());
}

}  // namespace tensorlift
