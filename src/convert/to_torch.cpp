#include <array>

#include "api/save.h"
#include "convert/writers.h"
#include "sink/file_device.h"
#include "transfer/transfer.h"

namespace tensorlift {

std::vector<std::string> write_as_torch(const Manifest& manifest, const PickleRoot& root,
                                        const Selection& selection, const OutputFile& file,
                                        const ConvertOptions& options) {
  const Layout layout =
      lay_out(manifest, selection, choose_destinations(manifest, selection, "cpu", {}, false),
              {.cast = options.dtype});
  TorchArchive archive(file, write_torch_pickle(manifest, root, selection, layout));
  std::vector<Block> blocks = layout.blocks;
  std::vector<Buffer> buffers;
  for (Block& block : blocks) {
    block.device = 0;
    buffers.push_back({archive.add_storage(block.buffer_bytes()), block.buffer_bytes(), nullptr});
  }
  FileDevice device(file, true);
  OverflowLog overflows(manifest);
  transfer(manifest, blocks, buffers, std::array<Device*, 1>{&device}, options.transfer,
           &overflows);
  std::vector<std::uint32_t> crcs;
  crcs.reserve(buffers.size());
  for (const Buffer& buffer : buffers) crcs.push_back(device.crc_of(buffer));
  archive.finish(crcs);
  return overflows.names(selection, layout);
}

}  // namespace tensorlift
