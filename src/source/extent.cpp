#include "source/extent.h"

#include <zlib.h>

#include <algorithm>

#include "base/bytes.h"
#include "base/crc32.h"

namespace tensorlift {
namespace {

constexpr std::size_t kInputBytes = std::size_t{32} << 10;
constexpr std::size_t kMaxOutputBytes = std::size_t{1} << 30;  // zlib counts in 32 bits.

}  // namespace

std::string read_extent(const Extent& extent, bool verify) {
  std::string bytes(extent.size_bytes, '\0');
  if (extent.deflated) {
    Inflater(extent).read(writable_bytes(bytes));
  } else {
    extent.source->read_at(extent.file_offset, writable_bytes(bytes));
  }
  if (verify && extent.crc) check_crc32(*extent.crc, crc32_update(0, bytes_of(bytes)));
  return bytes;
}

Inflater::Inflater(const Extent& extent) : extent_(extent), stream_(std::make_unique<z_stream>()) {
  if (inflateInit2(stream_.get(), -MAX_WBITS) != Z_OK) throw std::bad_alloc();
}

Inflater::~Inflater() {
  inflateEnd(stream_.get());
}

void Inflater::read(std::span<std::byte> out) {
  z_stream& stream = *stream_;
  while (!out.empty()) {
    if (stream.avail_in == 0 && consumed_bytes_ < extent_.stored_bytes) {
      input_.resize(std::min<std::uint64_t>(kInputBytes, extent_.stored_bytes - consumed_bytes_));
      extent_.source->read_at(extent_.file_offset + consumed_bytes_, writable_bytes(input_));
      consumed_bytes_ += input_.size();
      stream.next_in = reinterpret_cast<Bytef*>(input_.data());
      stream.avail_in = static_cast<uInt>(input_.size());
    }
    const std::size_t offered = std::min(out.size(), kMaxOutputBytes);
    stream.next_out = reinterpret_cast<Bytef*>(out.data());
    stream.avail_out = static_cast<uInt>(offered);
    const int status = inflate(&stream, Z_NO_FLUSH);
    out = out.subspan(offered - stream.avail_out);
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    if (status != Z_OK && (status != Z_STREAM_END || !out.empty())) {
      corrupt("its compressed data is damaged ({}); download or copy the file again",
              stream.msg != nullptr ? stream.msg : "it ends before its stated size");
    }
  }
}

}  // namespace tensorlift
