#include "formats/tar/reader.h"

#include <array>
#include <map>
#include <unordered_map>

#include "base/limits.h"
#include "base/text.h"
#include "formats/torch_pickle.h"
#include "pickle/reader.h"

namespace tensorlift {
namespace {

using pickle::Graph;

constexpr std::uint64_t kBlockBytes = 512;
constexpr std::uint64_t kMaxMembers = 1000;  // A checkpoint has four, and their headers.
constexpr std::uint64_t kMaxPaxBytes = std::uint64_t{64} << 10;

std::string_view text_field(std::string_view header, std::size_t offset, std::size_t size) {
  std::string_view text = header.substr(offset, size);
  return take_until(text, '\0');
}

// A pax header's lines read "LENGTH KEY=VALUE". Members of 8 GiB or more have their size there.
std::optional<std::uint64_t> pax_size(std::string_view lines) {
  while (!lines.empty()) {
    std::string_view line = take_until(lines, '\n');
    take_until(line, ' ');
    if (take_until(line, '=') == "size") return parse_number<std::uint64_t>(line);
  }
  return std::nullopt;
}

using Members = std::map<std::string, Extent, std::less<>>;

Members list_members(const Source& source) {
  Members members;
  std::optional<std::uint64_t> long_size;
  std::uint64_t offset = 0;
  for (std::uint64_t count = 0; offset < source.size() && count < kMaxMembers; ++count) {
    const std::string header = read_range(source, offset, kBlockBytes, "a tar header");
    const std::string_view name = text_field(header, 0, 100);
    if (name.empty()) break;
    auto size = std::exchange(long_size, std::nullopt);
    if (!size) size = parse_number<std::uint64_t>(trim(text_field(header, 124, 12)), 8);
    if (!size) corrupt("the tar header at byte {} is damaged", offset);
    offset += kBlockBytes;
    require_range(source, offset, *size, "tar member " + quote(name));
    if (header[156] == 'x') {
      long_size = pax_size(read_range(source, offset, std::min(*size, kMaxPaxBytes), "a header"));
    } else {
      members[std::string(name.substr(name.starts_with("./") ? 2 : 0))] =
          Extent::plain(source, offset, *size);
    }
    offset += round_up(*size, kBlockBytes);
  }
  return members;
}

Cursor open_member(const Members& members, std::string_view name, const Source& source) {
  const auto found = members.find(name);
  if (found == members.end()) {
    std::vector<std::string> names;
    for (const auto& member : members) names.push_back(member.first);
    corrupt(
        "this tar archive is truncated, or is not a checkpoint: its member \"{}\" is missing; if "
        "one of {} is a checkpoint, extract that",
        name, quote_list(names));
  }
  return {source, found->second.file_offset, found->second.end_offset(), "a tar member"};
}

std::uint64_t read_count(Cursor& cursor) {
  Graph graph;
  const std::uint64_t count = count_at(graph, pickle::read(cursor, graph), "a count");
  if (count > limits::kRecords) {
    fail(ErrorKind::limit, "the file is over the limit of {} records", limits::kRecords);
  }
  return count;
}

std::span<const NodeId> fields(const Graph& graph, NodeId node, std::size_t count) {
  if (graph.tuple_items(node).size() != count) corrupt("a record in the tar archive is malformed");
  return graph.tuple_items(node);
}

// What a persistent id can name.
struct TarObject {
  Reference reference;
  bool is_tensor = false;
  std::vector<std::int64_t> shape{};
  std::vector<std::int64_t> strides{};
  std::uint64_t offset = 0;
  NodeId first_node = kNone;
};

class TarReader {
 public:
  TarReader(Manifest& manifest, const Source& source)
      : manifest_(manifest), source_(source), members_(list_members(source)) {}

  void run() {
    read_storages();
    read_tensors();
    Cursor cursor = open_member(members_, "pickle", source_);
    const NodeId first = manifest_.graph.size();
    manifest_.format = Format::tar;
    manifest_.root = pickle::read(cursor, manifest_.graph);
    manifest_.pickle.reset();
    manifest_.end_offset = cursor.position();
    for (NodeId node = first; node < manifest_.graph.size(); ++node) {
      if (manifest_.graph.kind(node) == pickle::Kind::persistent) link(node);
    }
  }

 private:
  TarObject& object(const Graph& graph, NodeId key_node) {
    const std::string key = key_at(graph, key_node, "a key");
    const auto found = objects_.find(key);
    if (found == objects_.end()) corrupt("the storage or tensor {} is missing", quote(key));
    return found->second;
  }

  void read_storages() {
    Cursor cursor = open_member(members_, "storages", source_);
    for (std::uint64_t left = read_count(cursor); left > 0; --left) {
      Graph graph;
      const auto record = fields(graph, pickle::read(cursor, graph), 3);
      const std::string key = key_at(graph, record[0], "a key");
      Reference whole{.dtype = storage_dtype_at(graph, record[2])};
      whole.size_bytes = checked_multiply(cursor.take<std::uint64_t>(), element_bytes(whole.dtype));
      whole.storage =
          manifest_.add_storage(key, key_at(graph, record[1], "a storage's device"),
                                Extent::plain(source_, cursor.position(), whole.size_bytes));
      cursor.skip(whole.size_bytes, "a storage");
      objects_[key] = {whole};
    }
    Graph graph;
    const NodeId views = pickle::read(cursor, graph);
    for (const pickle::Item& item : graph.items(views)) {
      const auto record = fields(graph, item.value, 4);
      Reference view = object(graph, record[1]).reference;
      const auto bytes_at = [&](NodeId count) {
        return checked_multiply(count_at(graph, count, "a view's size"), element_bytes(view.dtype));
      };
      view.offset_bytes = checked_add(view.offset_bytes, bytes_at(record[2]));
      view.size_bytes = bytes_at(record[3]);
      objects_[key_at(graph, record[0], "a key")] = {view};
    }
  }

  void read_tensors() {
    Cursor cursor = open_member(members_, "tensors", source_);
    for (std::uint64_t left = read_count(cursor); left > 0; --left) {
      Graph graph;
      const auto record = fields(graph, pickle::read(cursor, graph), 3);
      TarObject tensor{object(graph, record[1]).reference, true};
      const auto rank = cursor.take<std::uint32_t>();
      check_rank(rank);
      cursor.take<std::uint32_t>();  // The rank was written as eight bytes.
      for (auto* dimensions : {&tensor.shape, &tensor.strides}) {
        while (dimensions->size() < rank) dimensions->push_back(cursor.take<std::int64_t>());
      }
      tensor.offset = cursor.take<std::uint64_t>();
      objects_[key_at(graph, record[0], "a key")] = std::move(tensor);
    }
  }

  // An id is a key, or (class, file, source) for the class of a module.
  void link(NodeId node) {
    const NodeId id = manifest_.graph.operands(node)[0];
    if (const auto items = manifest_.graph.tuple_items(id); !items.empty()) {
      manifest_.aliases[node] = manifest_.resolve_alias(items[0]);
      return;
    }
    TarObject& named = object(manifest_.graph, id);
    if (named.first_node != kNone) {
      manifest_.aliases[node] = named.first_node;
      return;
    }
    named.first_node = named.reference.node = node;
    const std::uint32_t reference = manifest_.add_reference(named.reference);
    if (!named.is_tensor) return;
    manifest_.add_dense({.node = node,
                         .reference = reference,
                         .dtype = named.reference.dtype,
                         .offset = named.offset,
                         .is_leaf = true},
                        named.shape, named.strides);
  }

  Manifest& manifest_;
  const Source& source_;
  Members members_;
  std::unordered_map<std::string, TarObject> objects_;
};

}  // namespace

bool looks_like_tar(std::string_view head) {
  return head.size() >= 262 && head.substr(257, 5) == "ustar";
}

void read_tar(const ReadContext& context) {
  TarReader(context.manifest, *context.source).run();
}

}  // namespace tensorlift
