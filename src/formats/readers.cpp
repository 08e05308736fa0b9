#include "formats/readers.h"

#include <algorithm>
#include <array>

#include "formats/dcp/reader.h"
#include "formats/diagnosis.h"
#include "formats/gguf/reader.h"
#include "formats/legacy/reader.h"
#include "formats/safetensors/reader.h"
#include "formats/sharded/reader.h"
#include "formats/tar/reader.h"
#include "formats/zero/reader.h"
#include "formats/zip/reader.h"
#include "source/cursor.h"

namespace tensorlift {
namespace {

constexpr std::uint64_t kHeadBytes = 512;

struct FormatReader {
  // `head` is the file's first kHeadBytes, or all of a shorter one.
  bool (*recognises)(std::string_view head);

  // Also sets the manifest's `format`, `root`, `pickle` and `end_offset` to describe the source.
  void (*read)(const ReadContext& context);
};

// The first that recognises a file reads it.
constexpr auto kReaders = std::to_array<FormatReader>({
    {looks_like_safetensors, read_safetensors},
    {looks_like_zip, read_zip},
    {looks_like_gguf, read_gguf},
    {looks_like_dcp, read_dcp},
    {looks_like_legacy, read_legacy},
    {looks_like_sharded, read_sharded},
    {looks_like_tar, read_tar},  // Last: its mark lies where another format may have any text.
});

}  // namespace

void read_checkpoint(const ReadContext& context) {
  const Source& source = *context.source;
  context.manifest.sources.push_back(context.source);
  naming_file(source.name(), [&] {
    // Its content can be a sound checkpoint, of one tensor or of some rows of each.
    if (is_distributed_piece(source.name())) {
      fail(ErrorKind::unsupported, "this is one file of a distributed checkpoint; open its folder");
    }
    if (context.is_of_folder && is_zero_share(context.file_name())) return read_zero(context);
    const std::string head = read_range(source, 0, std::min(source.size(), kHeadBytes), "the file");
    for (const FormatReader& reader : kReaders) {
      if (reader.recognises(head)) return reader.read(context);
    }
    diagnose_unknown(source, head);
  });
}

}  // namespace tensorlift
