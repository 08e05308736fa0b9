#include "formats/safetensors/reader.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <deque>
#include <memory_resource>
#include <tuple>
#include <unordered_set>

#include "base/dtype_traits.h"
#include "base/limits.h"
#include "base/text.h"
#include "base/warm_heap.h"
#include "formats/json.h"
#include "manifest/arrays.h"
#include "source/cursor.h"

namespace tensorlift {
namespace {

using pickle::Kind;
using Type = JsonEvent::Type;

constexpr std::size_t kLengthBytes = 8;
constexpr std::uint64_t kMostWarmedHeaderBytes = std::uint64_t{6} << 20;

struct HeaderEntry {
  std::string name;
  std::string code{};
  std::optional<std::vector<std::int64_t>> shape{};
  std::array<std::uint64_t, 2> offsets{};
  std::size_t offset_count = 0;
};

void note_field(HeaderEntry& tensor, const JsonEvent& event) {
  const std::string_view key = event.path[1];
  const bool is_value = event.path.size() == 2;
  const bool is_count = event.path.size() == 3 && event.type == Type::count &&
                        event.path[2].empty() && event.count <= kMaxSize;
  if (key == "dtype" && is_value && event.type == Type::string) {
    tensor.code = event.text;
  } else if (key == "shape" && is_value && event.type == Type::array) {
    tensor.shape.emplace().reserve(3);
  } else if (key == "shape" && is_count && tensor.shape) {
    tensor.shape->push_back(static_cast<std::int64_t>(event.count));
    check_rank(tensor.shape->size());
  } else if (key == "data_offsets" && is_value && event.type == Type::array) {
    tensor.offset_count = 0;
  } else if (key == "data_offsets" && is_count && tensor.offset_count < 2) {
    tensor.offsets.at(tensor.offset_count++) = event.count;
  } else if (key == "dtype" || key == "shape" || key == "data_offsets") {
    corrupt("tensor {}: its {} is malformed", quote(tensor.name), key);
  }
}

void check_complete(const HeaderEntry& tensor) {
  if (tensor.code.empty() || !tensor.shape || tensor.offset_count != 2) {
    corrupt("tensor {}: its dtype, shape or data_offsets is missing", quote(tensor.name));
  }
}

std::deque<HeaderEntry> read_header(Manifest& manifest, const Source& source, std::uint64_t size) {
  std::deque<HeaderEntry> tensors;
  walk_json(source, kLengthBytes, size, "the safetensors header", [&](const JsonEvent& event) {
    if (event.path.empty()) {
      if (event.type != Type::object) corrupt("the safetensors header is not a JSON object");
    } else if (event.path[0] == std::string_view("__metadata__")) {
      manifest.has_metadata |= event.type == Type::object;
      if (event.path.size() == 2 && event.type == Type::string) {
        manifest.metadata[event.path[1]] = event.text;
      } else if (event.path.size() > 1) {
        corrupt("the metadata {} is not a string", quote(event.path[1]));
      }
    } else if (event.path.size() == 1) {
      if (!tensors.empty()) check_complete(tensors.back());
      tensors.push_back({event.path[0]});
    } else {
      note_field(tensors.back(), event);
    }
  });
  if (!tensors.empty()) check_complete(tensors.back());
  return tensors;
}

// Adds a contiguous tensor, and returns its node.
NodeId add_tensor(Manifest& manifest, const HeaderEntry& tensor, const Extent& extent) {
  const auto dtype = dtype_of_safetensors_code(tensor.code);
  if (!dtype) fail(ErrorKind::unsupported, "torch has no dtype for {}", quote(tensor.code));
  std::vector<std::int64_t> shape = tensor.shape.value_or(std::vector<std::int64_t>());
  if (*dtype == DType::float4_e2m1fn_x2) {  // The header counts values; torch counts pairs.
    if (shape.empty() || shape.back() % 2 != 0) corrupt("its shape {} splits a byte", shape);
    shape.back() /= 2;
  }
  const Array array{tensor.name, *dtype, shape};
  const std::uint64_t needed = array.size_bytes();
  if (needed != extent.size_bytes) {
    corrupt("its shape {} needs {} bytes, but its offsets span {}", shape, needed,
            extent.size_bytes);
  }
  require_range(*extent.source, extent.file_offset, extent.size_bytes, "its data");
  return add_array(manifest, array, extent);
}

}  // namespace

bool looks_like_safetensors(std::string_view head) {
  // No other format has both the high bytes of the length zero, and a brace after them.
  return head.size() > kLengthBytes && field<std::uint16_t>(head, 6) == 0 &&
         trim(head.substr(kLengthBytes)).starts_with('{');
}

void read_safetensors(const ReadContext& context) {
  Manifest& manifest = context.manifest;
  const Source& source = *context.source;
  const auto header_bytes =
      field<std::uint64_t>(read_range(source, 0, kLengthBytes, "a length"), 0);
  // A tensor takes about ten times as much here as in the header.
  const WarmHeap heap(std::min({header_bytes, source.size(), kMostWarmedHeaderBytes}) * 10);
  std::deque<HeaderEntry> tensors = read_header(manifest, source, header_bytes);
  if (!std::ranges::is_sorted(tensors, {}, &HeaderEntry::offsets)) {
    std::ranges::stable_sort(tensors, {}, &HeaderEntry::offsets);
  }

  const std::uint64_t data_offset = kLengthBytes + header_bytes;
  std::uint64_t covered = 0;
  std::pmr::monotonic_buffer_resource nodes;
  std::pmr::unordered_set<std::string_view> names(tensors.size(), &nodes);
  if (manifest.storages.empty()) manifest.reserve_for(tensors.size());
  std::vector<NodeId> items;
  for (const HeaderEntry& tensor : tensors) {
    try {
      const std::uint64_t begin = tensor.offsets[0];
      const std::uint64_t end = tensor.offsets[1];
      if (!names.insert(tensor.name).second) corrupt("the header lists it twice");
      if (end < begin) corrupt("its offsets {} run backwards", tensor.offsets);
      if (begin != covered) {
        corrupt("its offsets {} {} the data before it, which ends at {}", tensor.offsets,
                begin < covered ? "overlap" : "leave a gap after", covered);
      }
      items.push_back(manifest.graph.add_text(Kind::string, tensor.name));
      items.push_back(
          add_tensor(manifest, tensor, Extent::plain(source, data_offset + begin, end - begin)));
      covered = end;
    } catch (const Error& error) {
      throw error.about("tensor " + quote(tensor.name));
    }
  }
  if (data_offset + covered != source.size()) {
    corrupt("the tensors' offsets end at byte {}, but the file has {} bytes", data_offset + covered,
            source.size());
  }
  manifest.format = Format::safetensors;
  set_root_dict(manifest, items);
  manifest.end_offset = source.size();
}

}  // namespace tensorlift
