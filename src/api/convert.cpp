#include "api/convert.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "api/load.h"
#include "base/dtype_traits.h"
#include "devices/backends.h"
#include "formats/json.h"
#include "formats/safetensors/writer.h"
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
                options.dtype && is_cast_source(info.dtype) ? *options.dtype : info.dtype,
                info.shape};
    outputs.push_back({std::move(array), entry.dense, std::move(info)});
  }
  return outputs;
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
void write_shard(const Manifest& manifest, Shard shard, const OutputFile& file,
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
  transfer(manifest, layout.blocks, buffers, std::array<Device*, 2>{&direct, &indirect},
           options.transfer);

  Gatherer gatherer(scratch->read_back(), file);
  for (std::size_t i = 0; i < shard.size(); ++i) {
    const auto& [array, tensor, info] = shard[i];
    if (layout.blocks[block_of(shard[i])].device == 0) continue;
    const std::size_t width = element_bytes(array.dtype);
    gatherer.pack(buffers[block_of(shard[i])].handle + (info.offset * width), width, info.shape,
                  info.strides, offsets[i]);
  }
}

std::string index_text(std::span<const Shard> shards, const Converted& converted) {
  std::vector<std::string> lines;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::string file = json_string(path_text(converted.files[i].filename()));
    for (const Output& output : shards[i]) {
      lines.push_back(fmt::format("\n    {}: {}", json_string(output.array.name), file));
    }
  }
  return fmt::format(
      "{{\n  \"metadata\": {{\"total_size\": {}}},\n  \"weight_map\": {{{}\n  }}\n}}\n",
      converted.size_bytes, fmt::join(lines, ","));
}

}  // namespace

Converted convert_to_safetensors(const Manifest& manifest, const fs::path& path,
                                 const ConvertOptions& options) {
  check_host_budget(options.transfer.host_budget);
  const std::vector<Output> outputs = list_outputs(manifest, options);
  const std::vector<Shard> shards = split(outputs, options.max_shard_bytes);
  Converted converted{.files = {}, .tensors = outputs.size()};
  for (const Output& output : outputs) converted.size_bytes += output.array.size_bytes();

  std::vector<std::unique_ptr<OutputFile>> files;
  for (const Shard& shard : shards) {
    fs::path& shard_path = converted.files.emplace_back(path);
    if (shards.size() > 1) {
      shard_path.replace_filename(path.stem());
      shard_path += fmt::format("-{:05}-of-{:05}", files.size() + 1, shards.size());
      shard_path += path.extension();
    }
    files.push_back(replace_file(shard_path));
    write_shard(manifest, shard, *files.back(), shard_path, options);
  }
  if (shards.size() > 1) {
    files.push_back(replace_file(converted.files.emplace_back(path) += ".index.json"));
    files.back()->write_at(0, bytes_of(index_text(shards, converted)));
  }
  for (const auto& file : files) file->commit();  // Only now that all are whole; the index last.
  return converted;
}

}  // namespace tensorlift
