#include "formats/legacy/reader.h"

#include <unordered_map>

#include "base/text.h"
#include "formats/torch_pickle.h"
#include "manifest/index.h"
#include "pickle/reader.h"

namespace tensorlift {
namespace {

// The number 0x1950a86a20f9469cfc6c, as binary and as text protocols write it.
constexpr std::string_view kBinaryMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr std::string_view kTextMagic = "L119547037146038801333356L";
constexpr std::int64_t kProtocolVersion = 1001;

struct PendingStorage {
  std::uint32_t storage;
  std::size_t element_bytes;
};

void read_preamble(Cursor& cursor) {
  pickle::Graph graph;
  pickle::read(cursor, graph);  // The magic number.
  if (graph.as_integer(pickle::read(cursor, graph)) != kProtocolVersion) {
    fail(ErrorKind::unsupported, "this version of torch's legacy format is unknown");
  }
  pickle::read(cursor, graph);  // Facts about the writer, which torch ignores too.
}

void attach(Extent& extent, std::size_t element_bytes, const Source& source, Cursor& cursor) {
  const std::uint64_t size_bytes = checked_multiply(cursor.take<std::uint64_t>(), element_bytes);
  if (size_bytes != extent.size_bytes) {
    corrupt("its data has {} bytes, but the size of its storage is {}", size_bytes,
            extent.size_bytes);
  }
  extent = Extent::plain(source, cursor.position(), size_bytes);
  cursor.skip(size_bytes, "its data");
}

}  // namespace

bool looks_like_legacy(std::string_view head) {
  return head.starts_with(kTextMagic) ||
         (head.starts_with('\x80') && contains(head.substr(0, 24), kBinaryMagic));
}

void read_legacy(const ReadContext& context) {
  Manifest& manifest = context.manifest;
  const Source& source = *context.source;
  Cursor cursor(source, 0, source.size(), "the checkpoint");
  read_preamble(cursor);
  const std::size_t first_reference = manifest.references.size();
  const std::uint64_t pickle_offset = cursor.position();
  manifest.format = Format::legacy;
  manifest.root = read_torch_pickle(manifest, cursor);
  manifest.pickle = Extent::plain(source, pickle_offset, cursor.position() - pickle_offset);

  std::unordered_map<std::string, PendingStorage> pending;
  for (const Reference& reference : std::span(manifest.references).subspan(first_reference)) {
    pending.try_emplace(manifest.storages[reference.storage].key,
                        PendingStorage{reference.storage, element_bytes(reference.dtype)});
  }
  pickle::Graph keys;
  const NodeId list = pickle::read(cursor, keys);
  for (const pickle::Item& item : keys.items(list)) {
    const std::string key = key_at(keys, item.value, "a storage's key");
    const auto found = pending.extract(key);
    if (!found) corrupt("storage {} is listed twice, or nothing uses it", quote(key));
    const PendingStorage& next = found.mapped();
    try {
      attach(manifest.storages[next.storage].extent, next.element_bytes, source, cursor);
    } catch (const Error& error) {
      throw error.about(describe_storage(manifest, next.storage));
    }
  }
  if (!pending.empty()) {
    corrupt("{}: its data is missing", describe_storage(manifest, pending.begin()->second.storage));
  }
  manifest.end_offset = cursor.position();
}

}  // namespace tensorlift
