#include "formats/safetensors/writer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "base/dtype_traits.h"
#include "base/limits.h"
#include "formats/json.h"

namespace tensorlift {
namespace {

std::string describe(const Array& array, std::uint64_t begin) {
  const std::string_view code = traits(array.dtype).safetensors_code;
  const bool in_pairs = array.dtype == DType::float4_e2m1fn_x2;
  if (code.empty() || (in_pairs && array.shape.empty())) {
    fail(ErrorKind::unsupported, "tensor {}: safetensors cannot hold this {} tensor",
         quote(array.name), to_string(array.dtype));
  }
  if (array.name == "__metadata__") {
    fail(ErrorKind::unsupported, "safetensors reserves the name \"__metadata__\"");
  }
  return fmt::format(
      R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", json_string(array.name), code,
      fmt::join(header_shape(array.dtype, array.shape), ","), begin, begin + array.size_bytes());
}

}  // namespace

std::vector<std::int64_t> header_shape(DType dtype, std::span<const std::int64_t> shape) {
  std::vector<std::int64_t> sizes(shape.begin(), shape.end());
  if (dtype == DType::float4_e2m1fn_x2 && !sizes.empty()) {
    sizes.back() =
        static_cast<std::int64_t>(checked_multiply(static_cast<std::uint64_t>(sizes.back()), 2));
  }
  return sizes;
}

std::vector<std::uint64_t> write_safetensors_header(
    const OutputFile& file, std::span<const Array> arrays,
    const std::map<std::string, std::string>& metadata) {
  std::vector<std::string> notes;
  notes.reserve(metadata.size());
  for (const auto& [key, value] : metadata) {
    notes.push_back(json_string(key) + ":" + json_string(value));
  }
  std::vector<std::string> members;
  if (!notes.empty())
    members.push_back(fmt::format(R"("__metadata__":{{{}}})", fmt::join(notes, ",")));

  // The format allows no padding, so the widest elements go first to keep all of them aligned.
  std::vector<std::size_t> order(arrays.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](std::size_t i) { return element_bytes(arrays[i].dtype); });
  std::vector<std::uint64_t> offsets(arrays.size());
  std::uint64_t end = 0;
  for (const std::size_t i : order) {
    members.push_back(describe(arrays[i], end));
    offsets[i] = std::exchange(end, checked_add(end, arrays[i].size_bytes()));
  }

  std::string header = fmt::format("{{{}}}", fmt::join(members, ","));
  header.resize(round_up(header.size(), sizeof(std::uint64_t)), ' ');
  const std::uint64_t length = header.size();
  if (length > limits::kJsonBytes) {
    fail(ErrorKind::limit, "the safetensors header would be over the limit of {} bytes",
         limits::kJsonBytes);
  }
  file.write_at(0, std::as_bytes(std::span(&length, 1)));
  file.write_at(sizeof length, bytes_of(header));
  for (std::uint64_t& offset : offsets) offset += sizeof length + length;
  return offsets;
}

}  // namespace tensorlift
