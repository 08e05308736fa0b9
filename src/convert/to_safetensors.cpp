#include <array>

#include "convert/writers.h"
#include "formats/safetensors/writer.h"
#include "sink/file_device.h"
#include "sink/gather.h"
#include "transfer/transfer.h"

namespace tensorlift {

// A tensor that fills its storage in order streams straight to its place. Any other storage goes to
// a scratch file first, whole, so that it is verified, and its tensors are gathered from there.
std::vector<std::string> write_as_safetensors(const Manifest& manifest,
                                              std::span<const Output> shard, const OutputFile& file,
                                              const std::filesystem::path& path,
                                              const ConvertOptions& options) {
  std::vector<Array> arrays;
  std::vector<std::uint32_t> tensors;
  for (const Output& output : shard) {
    arrays.push_back(output.array);
    tensors.push_back(output.tensor);
  }
  auto metadata = manifest.metadata;
  std::erase_if(metadata, [&](const auto& note) {  // Such as a GGUF file's vocabulary.
    return manifest.json_metadata.contains(note.first) && note.second.starts_with('[');
  });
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
    const TensorInfo& info = shard[i].info;
    if (layout.blocks[block_of(shard[i])].device == 0) continue;
    const std::size_t width = element_bytes(shard[i].array.dtype);
    gatherer.pack(buffers[block_of(shard[i])].handle + (info.offset * width), width, info.shape,
                  info.strides, offsets[i]);
  }
  return overflows.names(selection, layout);
}

}  // namespace tensorlift
