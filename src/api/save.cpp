#include "api/save.h"

#include <algorithm>

#include "base/crc32.h"
#include "formats/safetensors/writer.h"

namespace tensorlift {
namespace {

std::uint32_t write_pieces(const CopyOut& copy, const OutputFile& file, bool sums) {
  std::uint32_t crc = 0;
  for (std::uint64_t done = 0; done < copy.buffer.size_bytes;) {
    const std::span<const std::byte> piece = copy.next_piece();
    if (piece.empty() || piece.size() > copy.buffer.size_bytes - done) {
      fail(ErrorKind::invalid_argument, "{}: its pieces do not add up to its size", copy.label);
    }
    file.write_at(copy.destination + std::exchange(done, done + piece.size()), piece);
    if (sums) crc = crc32_update(crc, piece);
  }
  return crc;
}

// As `copy_out`, where some of the copies may come in pieces.
std::vector<std::uint32_t> write_copies(std::span<const CopyOut> copies, const OutputFile& file,
                                        const TransferOptions& options) {
  if (std::ranges::all_of(copies, &CopyOut::device)) return copy_out(copies, &file, options);
  std::vector<CopyOut> whole;
  std::ranges::copy_if(copies, std::back_inserter(whole), &CopyOut::device);
  std::vector<std::uint32_t> of_whole = copy_out(whole, &file, options);
  of_whole.resize(whole.size());
  std::vector<std::uint32_t> crcs;
  auto next = of_whole.begin();
  for (const CopyOut& copy : copies) {
    crcs.push_back(copy.device != nullptr ? *next++ : write_pieces(copy, file, options.verify));
  }
  return crcs;
}

}  // namespace

TorchArchive::TorchArchive(const OutputFile& file, std::string_view pickle) : zip_(file) {
  // No ".format_version": it tells torch to work out offsets as if its own writer had made them.
  zip_.add("archive/data.pkl", pickle);
  zip_.add("archive/byteorder", "little");
  zip_.add("archive/version", "3\n");
}

std::uint64_t TorchArchive::add_storage(std::uint64_t size_bytes) {
  records_.push_back(zip_.reserve(fmt::format("archive/data/{}", records_.size()), size_bytes));
  return zip_.data_offset(records_.back());
}

void TorchArchive::finish(std::span<const std::uint32_t> crcs) {
  for (std::size_t i = 0; i < records_.size(); ++i) zip_.set_crc(records_[i], crcs[i]);
  zip_.finish();
}

void save_zip(const OutputFile& file, std::string_view pickle, std::span<CopyOut> copies,
              TransferOptions options) {
  TorchArchive archive(file, pickle);
  for (CopyOut& copy : copies) copy.destination = archive.add_storage(copy.buffer.size_bytes);
  options.verify = true;
  archive.finish(write_copies(copies, file, options));
}

void save_safetensors(const OutputFile& file, std::span<const Array> arrays,
                      const std::map<std::string, std::string>& metadata, std::span<CopyOut> copies,
                      TransferOptions options) {
  const std::vector<std::uint64_t> offsets = write_safetensors_header(file, arrays, metadata);
  for (std::size_t i = 0; i < copies.size(); ++i) copies[i].destination = offsets.at(i);
  options.verify = false;
  write_copies(copies, file, options);
}

}  // namespace tensorlift
