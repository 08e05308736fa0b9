// Writes buffers as a checkpoint. Each function sets the copies' destinations.
#pragma once

#include <map>
#include <string_view>

#include "formats/zip/writer.h"
#include "manifest/arrays.h"
#include "transfer/copy_out.h"

namespace tensorlift {

// The records of torch's zip format. Borrows its file.
class TorchArchive {
 public:
  TorchArchive(const OutputFile& file, std::string_view pickle);

  // Leaves room for the next storage, and returns its offset. The pickle calls the first one "0".
  std::uint64_t add_storage(std::uint64_t size_bytes);

  void finish(std::span<const std::uint32_t> crcs);

 private:
  ZipWriter zip_;
  std::vector<std::size_t> records_;
};

// `copies[i]` is the storage that `pickle` calls "i".
void save_zip(const OutputFile& file, std::string_view pickle, std::span<CopyOut> copies,
              TransferOptions options);

// `copies[i]` is the data of `arrays[i]`.
void save_safetensors(const OutputFile& file, std::span<const Array> arrays,
                      const std::map<std::string, std::string>& metadata, std::span<CopyOut> copies,
                      TransferOptions options);

}  // namespace tensorlift
