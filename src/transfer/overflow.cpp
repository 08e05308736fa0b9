#include "transfer/overflow.h"

#include <algorithm>

#include "manifest/index.h"
#include "transfer/cast.h"

namespace tensorlift {

void OverflowLog::examine(const Block& block, std::uint64_t block_offset,
                          std::span<const std::byte> bytes) {
  const std::uint64_t start = block.offset_bytes + block_offset;
  const std::size_t width = element_bytes(block.saved);
  for (const std::uint32_t id : unfound_tensors(block)) {
    const Dense& dense = manifest_.tensors[id];
    if (dense.dtype != block.saved || dense.count == 0) continue;
    const std::uint64_t first =
        manifest_.references[dense.reference].offset_bytes + (dense.offset * width);
    const std::uint64_t begin = std::max(first, start);
    const std::uint64_t end = std::min(first + (dense.reach * width), start + bytes.size());
    if (begin < end &&
        overflows(bytes.subspan(begin - start, end - begin), block.saved, block.dtype)) {
      const std::lock_guard lock(mutex_);
      found_.insert(id);
    }
  }
}

std::vector<std::uint32_t> OverflowLog::unfound_tensors(const Block& block) {
  const std::lock_guard lock(mutex_);
  std::vector<std::uint32_t> tensors;
  if (block.sole_tensor != kNone) {
    tensors.push_back(block.sole_tensor);
  } else {
    if (tensors_by_storage_.empty()) {
      for (std::uint32_t id = 0; id < manifest_.tensors.size(); ++id) {
        const std::uint32_t reference = manifest_.tensors[id].reference;
        if (reference == kNone) continue;
        tensors_by_storage_.emplace(manifest_.references[reference].storage, id);
      }
    }
    for (auto [at, end] = tensors_by_storage_.equal_range(block.storage); at != end; ++at) {
      tensors.push_back(at->second);
    }
  }
  std::erase_if(tensors, [this](std::uint32_t id) { return found_.contains(id); });
  return tensors;
}

std::vector<std::string> OverflowLog::names(const Selection& selection,
                                            const Layout& layout) const {
  std::vector<std::string> names;
  if (found_.empty()) return names;
  for (const Entry& entry : manifest_.index().entries) {
    if (!found_.contains(entry.dense) ||
        !std::ranges::binary_search(selection.tensors, entry.dense)) {
      continue;
    }
    const std::size_t position = selection.position_of(manifest_.tensors[entry.dense].reference);
    if (layout.blocks[layout.of_reference[position]].is_cast()) names.push_back(entry.name);
  }
  return names;
}

std::string overflow_warning(const std::vector<std::string>& names, std::string_view dtype) {
  return fmt::format("values too large for {} became infinite in {} {}", dtype,
                     names.size() == 1 ? "tensor" : "tensors", quote_list(names));
}

}  // namespace tensorlift
