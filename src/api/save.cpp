#include "api/save.h"

#include "formats/safetensors/writer.h"
#include "formats/zip/writer.h"

namespace tensorlift {

void save_zip(OutputFile& file, std::string_view pickle, std::span<CopyOut> copies,
              TransferOptions options) {
  // No ".format_version": it tells torch to work out offsets as if its own writer had made them.
  ZipWriter zip(file);
  zip.add("archive/data.pkl", pickle);
  zip.add("archive/byteorder", "little");
  zip.add("archive/version", "3\n");
  std::vector<std::size_t> records;
  for (CopyOut& copy : copies) {
    records.push_back(
        zip.reserve(fmt::format("archive/data/{}", records.size()), copy.buffer.size_bytes));
    copy.destination = zip.data_offset(records.back());
  }
  options.verify = true;
  const std::vector<std::uint32_t> crcs = copy_out(copies, &file, options);
  for (std::size_t i = 0; i < records.size(); ++i) zip.set_crc(records[i], crcs[i]);
  zip.finish();
  file.commit();
}

void save_safetensors(OutputFile& file, std::span<const Array> arrays,
                      const std::map<std::string, std::string>& metadata, std::span<CopyOut> copies,
                      TransferOptions options) {
  const std::vector<std::uint64_t> offsets = write_safetensors_header(file, arrays, metadata);
  for (std::size_t i = 0; i < copies.size(); ++i) copies[i].destination = offsets.at(i);
  options.verify = false;
  copy_out(copies, &file, options);
  file.commit();
}

}  // namespace tensorlift
