#include "formats/zip/reader.h"

#include <algorithm>

#include "base/limits.h"
#include "base/text.h"
#include "formats/pt2/reader.h"
#include "formats/torch_pickle.h"
#include "formats/zip/archive.h"
#include "formats/zip/diagnosis.h"
#include "manifest/index.h"

namespace tensorlift {
namespace {

constexpr std::string_view kPickleName = "data.pkl";
constexpr std::uint64_t kNewestVersion = 10;

// The folder, with its slash, that holds the shallowest data.pkl.
std::string find_root(const ZipArchive& archive) {
  std::vector<std::string> roots;
  std::ptrdiff_t best_depth = 0;
  for (const ZipMember& member : archive.members()) {
    const std::string_view key = member.key;
    if (key != kPickleName && !key.ends_with("/data.pkl")) continue;
    if (key.starts_with("__macosx/")) continue;
    const std::ptrdiff_t depth = std::ranges::count(key, '/');
    if (!roots.empty() && depth > best_depth) continue;
    if (depth < best_depth) roots.clear();
    best_depth = depth;
    roots.emplace_back(key.substr(0, key.size() - kPickleName.size()));
  }
  if (roots.empty()) diagnose_foreign_zip(archive);
  if (std::ranges::count(roots, roots[0]) != std::ssize(roots)) {
    fail(ErrorKind::unsupported, "the archive holds several checkpoints, in {}; zip each alone",
         quote_list(roots));
  }
  return roots[0];
}

class ZipReader {
 public:
  ZipReader(Manifest& manifest, const ZipArchive& archive, const OpenOptions& options)
      : manifest_(manifest),
        archive_(archive),
        root_(find_root(archive_)),
        verify_(options.verify),
        inflate_budget_(limits::kInflateFreeBytes +
                        (limits::kInflateRatio * archive.source().size())) {}

  void run() {
    check_version();
    big_endian_ = is_big_endian();
    const bool script = find("constants.pkl") != nullptr;
    manifest_.format = script ? Format::torchscript : Format::zip;
    const Extent pickle = locate_in_memory(*find(kPickleName));
    manifest_.pickle = pickle;
    manifest_.end_offset = pickle.end_offset();
    read_pickle(kPickleName, pickle, "data/", manifest_.root);
    if (!script) return;
    read_pickle("constants.pkl", locate_in_memory(*find("constants.pkl")), "constants/",
                manifest_.constants);
    list_script_records();
  }

 private:
  const ZipMember* find(std::string_view name) const {
    return archive_.find(root_ + lowercase(name));
  }

  // Locates a record that will be read into RAM.
  Extent locate_in_memory(const ZipMember& member) {
    if (member.size_bytes > limits::kPickleBytes) {
      fail(ErrorKind::limit, "record {} has {} bytes, over the limit of {}", quote(member.name),
           member.size_bytes, limits::kPickleBytes);
    }
    if (member.size_bytes > inflate_budget_) {
      fail(ErrorKind::limit, "record {} inflates from {} to {} bytes, over the limit for this file",
           quote(member.name), member.stored_bytes, member.size_bytes);
    }
    inflate_budget_ -= member.size_bytes;
    return archive_.locate(member);
  }

  std::string read(std::string_view name, const Extent& extent) const {
    try {
      return read_extent(extent, verify_);
    } catch (const Error& error) {
      throw error.about("record " + quote(name));
    }
  }

  std::optional<std::string> read_text(std::string_view name) {
    const ZipMember* member = find(name);
    if (member == nullptr) return std::nullopt;
    return std::string(trim(read(name, locate_in_memory(*member))));
  }

  void check_version() {
    auto text = read_text(".data/version");
    if (!text) text = read_text("version");
    if (text && parse_number<std::uint64_t>(*text).value_or(kNone) > kNewestVersion) {
      fail(ErrorKind::unsupported, "the archive has version {}; the newest known is {}",
           quote(*text), kNewestVersion);
    }
  }

  bool is_big_endian() {
    // No checksum covers names, and a damaged one would pass for a file without this record.
    if (find("byteorder") == nullptr) {
      for (const ZipMember& member : archive_.members()) {
        if (member.size_bytes == std::string_view("big").size()) archive_.check_name(member);
      }
    }
    const std::string order = read_text("byteorder").value_or("little");
    if (order != "little" && order != "big") corrupt("the byte order {} is unknown", quote(order));
    return order == "big";
  }

  void read_pickle(std::string_view name, const Extent& extent, const std::string& folder,
                   NodeId& root) {
    const auto first = static_cast<std::uint32_t>(manifest_.storages.size());
    {
      const std::string bytes = read(name, extent);
      Cursor cursor(bytes, "the pickle");
      if (manifest_.graph.size() == 0) {
        const std::size_t tensors = std::min(archive_.members().size(), bytes.size() / 64);
        manifest_.reserve_for(tensors);
        manifest_.graph.reserve(11 * tensors, 24 * tensors);  // As torch pickles a plain one.
      }
      root = read_torch_pickle(manifest_, cursor);
    }
    attach(first, folder);
  }

  // Finds the bytes of the storages from `first` on.
  void attach(std::uint32_t first, const std::string& folder) {
    std::vector<std::pair<const ZipMember*, std::uint32_t>> found;
    std::uint32_t id = first;
    try {
      found.reserve(manifest_.storages.size() - first);
      for (; id < manifest_.storages.size(); ++id) {
        const ZipMember* last = found.empty() ? nullptr : found.back().first;
        found.emplace_back(&member_of(manifest_.storages[id], folder, last), id);
      }
      // In file order: some sources can only seek backwards by starting again.
      const auto offset = [](const auto& pair) { return pair.first->header_offset; };
      if (!std::ranges::is_sorted(found, {}, offset)) std::ranges::sort(found, {}, offset);
      std::vector<std::uint64_t> headers;
      headers.reserve(found.size());
      for (const auto& [member, storage] : found) headers.push_back(member->header_offset);
      archive_.source().expect_small_reads(headers);
      const ZipMember* previous = nullptr;
      for (const auto& [member, storage] : found) {
        id = storage;
        // Keys that differ only in case would load one record many times over.
        if (std::exchange(previous, member) == member) corrupt("its record overlaps another's");
        manifest_.storages[id].extent = archive_.locate(*member);
        manifest_.storages[id].big_endian = big_endian_;
      }
    } catch (const Error& error) {
      throw error.about(describe_storage(manifest_, id));
    }
    for (const Storage& storage : std::span(manifest_.storages).subspan(first)) {
      if (storage.extent.size_bytes != 0) manifest_.end_offset = storage.extent.end_offset();
    }
  }

  const ZipMember& member_of(Storage& storage, const std::string& folder,
                             const ZipMember* previous) {
    storage.key.insert(0, folder);
    key_.assign(root_).append(lowercase(storage.key));
    const ZipMember* member = archive_.find(key_, previous);
    if (member == nullptr) corrupt("its record {} is missing", quote(storage.key));
    if (member->size_bytes != storage.extent.size_bytes) {
      corrupt("its record {} has {} bytes, but the size of its storage is {}", quote(storage.key),
              member->size_bytes, storage.extent.size_bytes);
    }
    return *member;
  }

  void list_script_records() {
    for (const ZipMember& member : archive_.members()) {
      if (!member.key.starts_with(root_) || member.key.ends_with('/')) continue;
      const std::string_view key = member.key.substr(root_.size());
      if (key.starts_with("code/") || key.starts_with("extra/") || key == kPickleName ||
          key == "constants.pkl" || key == "version" || key == ".data/version") {
        std::string name(member.name.substr(root_.size()));
        std::ranges::replace(name, '\\', '/');
        manifest_.script_records.push_back({std::move(name), locate_in_memory(member)});
      }
    }
  }

  Manifest& manifest_;
  const ZipArchive& archive_;
  std::string root_;
  std::string key_;  // Reused, to spare an allocation for each storage.
  bool verify_;
  std::uint64_t inflate_budget_;
  bool big_endian_ = false;
};

}  // namespace

bool looks_like_zip(std::string_view head) {
  return head.starts_with(kZipSignature);
}

void read_zip(const ReadContext& context) {
  const ZipArchive archive(*context.source);
  if (is_pt2(archive)) return read_pt2(context, archive);
  ZipReader(context.manifest, archive, context.options).run();
}

void read_torch_save(Manifest& manifest, const Source& source, const OpenOptions& options) {
  if (!looks_like_zip(read_range(source, 0, kZipSignature.size(), "an archive"))) {
    corrupt("it is not an archive of torch.save");
  }
  const ZipArchive archive(source);
  ZipReader(manifest, archive, options).run();
  if (manifest.format != Format::zip) corrupt("it is TorchScript");
}

}  // namespace tensorlift
