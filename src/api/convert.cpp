#include "api/convert.h"

#include <algorithm>
#include <array>

#include "api/load.h"
#include "api/output_checkpoint.h"
#include "devices/backends.h"
#include "formats/safetensors/writer.h"
#include "formats/sharded/index_file.h"
#include "manifest/rebuild.h"
#include "plan/plan.h"
#include "platform/path.h"
#include "sink/gather.h"
#include "transfer/transfer.h"

namespace tensorlift {
namespace {

namespace fs = std::filesystem;

struct Output {
  Array array;
  std::uint32_t tensor;
  TensorInfo info;
};

using Shard = std::span<const Output>;

// A buffer's handle is its offset in the file.
class FileDevice final : public Device {
 public:
  explicit FileDevice(const OutputFile& file) : file_(file) {}

  Caps caps() const override { return {.name = "file", .staging_kind = kHostStaging}; }

  Buffer allocate(std::uint64_t size_bytes) override {
    return {std::exchange(end_, end_ + size_bytes), size_bytes, nullptr};
  }

  std::unique_ptr<Staging> staging(std::size_t size_bytes) override {
    return std::make_unique<PageableStaging>(size_bytes);
  }

  void submit(Staging& staging, Direction /*direction*/, std::span<const Copy> copies) override {
    for (const Copy& copy : copies) {
      file_.write_at(copy.buffer->handle + copy.buffer_offset,
                     staging.bytes().subspan(copy.staging_offset, copy.size_bytes));
    }
  }

  void wait(Staging& /*staging*/) override {}

 private:
  const OutputFile& file_;
  std::uint64_t end_ = 0;
};

std::vector<Output> list_outputs(const Manifest& manifest, const ConvertOptions& options) {
  const auto& entries = manifest.index().entries;
  const std::vector<bool> matched = match_keys(manifest, {options.key});
  std::vector<Output> outputs;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = entries[i];
    if (!matched[i] || !entry.is_tensor) continue;
    if (entry.dense == kNone || !manifest.tensors[entry.dense].is_plain()) {
      fail(ErrorKind::unsupported,
           "tensor {}: safetensors holds only plain dense tensors with data; choose others by key",
           quote(entry.name));
    }
    TensorInfo info = describe_tensor(manifest, entry);
    const bool strips = !options.key.empty() && entry.name.starts_with(options.key + ".");
    Array array{entry.name.substr(strips ? options.key.size() + 1 : 0),
                options.dtype && !manifest.keeps_dtype(entry.dense) ? *options.dtype : info.dtype,
                info.shape};
    outputs.push_back({std::move(array), entry.dense, std::move(info)});
  }
  return outputs;
}

// Whether the entry is a dict, list or tuple that only leads to other entries.
bool only_groups(const Manifest& manifest, const Entry& entry) {
  using pickle::Kind;
  const pickle::Graph& graph = manifest.graph;
  const Kind kind = graph.kind(entry.node);
  if (!entry.is_prunable && kind != Kind::dict && kind != Kind::list && kind != Kind::tuple)
    return false;
  const std::vector<pickle::Item> items = graph.items(entry.node);
  if (items.empty()) return entry.parent == kNone;
  // Only a prunable dict has entries for its numbers and strings.
  return entry.is_prunable || std::ranges::none_of(items, [&](const pickle::Item& item) {
           return is_scalar(graph, item.value);
         });
}

// For a conversion that takes the place of its own source.
void refuse_to_drop_values(const Manifest& manifest, const ConvertOptions& options) {
  if (manifest.format == Format::legacy && manifest.end_offset < manifest.sources.at(0)->size()) {
    fail(ErrorKind::invalid_argument,
         "converting it onto itself would drop all that follows its first checkpoint; write to "
         "another name");
  }
  const auto& entries = manifest.index().entries;
  const std::vector<bool> matched = match_keys(manifest, {options.key});
  std::vector<bool> ignored(entries.size());
  std::vector<std::string> dropped;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = entries[i];
    // state_dict() notes its modules' versions in this attribute, which no safetensors file has.
    const bool is_versions = entry.operand_id == kNone &&
                             (entry.name == "_metadata" || entry.name.ends_with("._metadata"));
    ignored[i] = is_versions || (entry.parent != kNone && ignored[entry.parent]);
    if (ignored[i]) continue;
    const auto tensor = tensor_at(manifest, entry.node);
    if (tensor ? matched[i] && tensor->state == kNone : only_groups(manifest, entry)) continue;
    dropped.push_back(entry.name);
    ignored[i] = true;
  }
  if (dropped.empty()) return;
  fail(ErrorKind::invalid_argument,
       "converting it onto itself would drop {}; write to another name",
       dropped[0].empty() ? "all but its tensors" : "values in " + quote_list(dropped));
}

std::vector<Shard> split(std::span<const Output> outputs, std::uint64_t max_bytes) {
  std::vector<Shard> shards{outputs.first(0)};
  std::uint64_t used = 0;
  for (const Output& output : outputs) {
    if (max_bytes != 0 && !shards.back().empty() && used + output.array.size_bytes() > max_bytes) {
      shards.emplace_back(&output, 0);
      used = 0;
    }
    shards.back() = {shards.back().data(), shards.back().size() + 1};
    used = checked_add(used, output.array.size_bytes());
  }
  return shards;
}

// A tensor that fills its storage in order streams straight to its place. Any other storage goes to
// a scratch file first, whole, so that it is verified, and its tensors are gathered from there.
// Returns the names of the tensors that overflowed.
std::vector<std::string> write_shard(const Manifest& manifest, Shard shard, const OutputFile& file,
                                     const fs::path& path, const ConvertOptions& options) {
  std::vector<Array> arrays;
  std::vector<std::uint32_t> tensors;
  for (const Output& output : shard) {
    arrays.push_back(output.array);
    tensors.push_back(output.tensor);
  }
  auto metadata = manifest.metadata;
  metadata.try_emplace("format", "pt");  // transformers insists on it.
  const std::vector<std::uint64_t> offsets = write_safetensors_header(file, arrays, metadata);
  const Selection selection = select_tensors(manifest, tensors);
  Layout layout =
      lay_out(manifest, selection, choose_destinations(manifest, selection, "cpu", {}, false),
              {.cast = options.dtype});
  const auto block_of = [&](const Output& output) {
    return layout.of_reference[selection.position_of(manifest.tensors[output.tensor].reference)];
  };
  std::vector<std::size_t> users(layout.blocks.size());
  for (const Output& output : shard) ++users[block_of(output)];

  const auto scratch = replace_file(path);  // Never committed.
  FileDevice direct(file);
  FileDevice indirect(*scratch);
  std::vector<Buffer> buffers(layout.blocks.size());
  for (std::size_t i = 0; i < shard.size(); ++i) {
    const std::uint32_t id = block_of(shard[i]);
    Block& block = layout.blocks[id];
    if (users[id] == 1 && block.sole_tensor == shard[i].tensor &&
        is_contiguous(shard[i].info.shape, shard[i].info.strides)) {
      buffers[id] = {offsets[i], block.buffer_bytes(), nullptr};
    } else if (std::exchange(block.device, 1) == 0) {
      buffers[id] = indirect.allocate(block.buffer_bytes());
    }
  }
  OverflowLog overflows(manifest);
  transfer(manifest, layout.blocks, buffers, std::array<Device*, 2>{&direct, &indirect},
           options.transfer, &overflows);

  Gatherer gatherer(scratch->read_back(), file);
  for (std::size_t i = 0; i < shard.size(); ++i) {
    const auto& [array, tensor, info] = shard[i];
    if (layout.blocks[block_of(shard[i])].device == 0) continue;
    const std::size_t width = element_bytes(array.dtype);
    gatherer.pack(buffers[block_of(shard[i])].handle + (info.offset * width), width, info.shape,
                  info.strides, offsets[i]);
  }
  return overflows.names(selection, layout);
}

}  // namespace

Converted convert_to_safetensors(const Manifest& manifest, const fs::path& path,
                                 const ConvertOptions& options) {
  check_host_budget(options.transfer.host_budget);
  const std::vector<Output> outputs = list_outputs(manifest, options);
  const std::vector<Shard> shards = split(outputs, options.max_shard_bytes);
  OutputCheckpoint checkpoint(path, shards.size());
  const bool is_in_place = checkpoint.overwrites(manifest);
  if (is_in_place) refuse_to_drop_values(manifest, options);
  if (shards.size() > 1 || (is_in_place && !options.key.empty()))
    checkpoint.refuse_to_break_links();

  Converted converted{.files = checkpoint.files(), .tensors = outputs.size()};
  IndexFile index{.weight_map = {}, .notes = is_in_place ? manifest.index_notes : IndexNotes()};
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const fs::path& file = converted.files[i];
    for (std::string& name :
         write_shard(manifest, shards[i], checkpoint.add_shard(), file, options)) {
      if (std::ranges::count(converted.overflowed, name) == 0)
        converted.overflowed.push_back(std::move(name));
    }
    for (const Output& output : shards[i]) {
      converted.size_bytes += output.array.size_bytes();
      index.weight_map.emplace_back(output.array.name, path_text(file.filename()));
    }
  }
  converted.removed = checkpoint.commit(
      shards.size() > 1 ? index_text(index, converted.size_bytes) : "", is_in_place);
  return converted;
}

}  // namespace tensorlift
