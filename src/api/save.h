// Writes buffers as a checkpoint. Each function sets the copies' destinations, and commits the
// file.
#pragma once

#include <map>
#include <string_view>

#include "manifest/arrays.h"
#include "transfer/copy_out.h"

namespace tensorlift {

// `copies[i]` is the storage that `pickle` calls "i".
void save_zip(OutputFile& file, std::string_view pickle, std::span<CopyOut> copies,
              TransferOptions options);

// `copies[i]` is the data of `arrays[i]`.
void save_safetensors(OutputFile& file, std::span<const Array> arrays,
                      const std::map<std::string, std::string>& metadata, std::span<CopyOut> copies,
                      TransferOptions options);

}  // namespace tensorlift
