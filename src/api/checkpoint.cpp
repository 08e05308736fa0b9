#include <algorithm>
#include <array>

#include "api/load.h"
#include "convert/convert.h"
#include "formats/open.h"
#include "tensorlift/tensorlift.h"
#include "transfer/transfer.h"

namespace tensorlift {

std::string_view version() {
  return TENSORLIFT_VERSION;
}

const Tensor& Weights::at(std::string_view name) const {
  const auto found =
      std::ranges::find_if(tensors, [&](const Tensor& tensor) { return tensor.info.name == name; });
  if (found == tensors.end())
    fail(ErrorKind::invalid_argument, "no tensor is named {}", quote(name));
  return *found;
}

Checkpoint Checkpoint::open(const std::filesystem::path& path, const OpenOptions& options) {
  return Checkpoint(open_manifest(path, options));
}

Checkpoint Checkpoint::open(const std::shared_ptr<Source>& source, const OpenOptions& options) {
  return Checkpoint(open_manifest(source, options));
}

Format Checkpoint::format() const {
  return manifest_->format;
}

std::vector<TensorInfo> Checkpoint::tensors() const {
  std::vector<TensorInfo> tensors;
  for (const Entry& entry : manifest_->index().entries) {
    if (entry.dense != kNone) tensors.push_back(describe_tensor(*manifest_, entry));
  }
  return tensors;
}

std::uint64_t Checkpoint::data_bytes() const {
  std::uint64_t total = 0;
  for (const Storage& storage : manifest_->storages) total += storage.extent.size_bytes;
  return total;
}

const std::vector<std::string>& Checkpoint::saved_devices() const {
  return manifest_->locations;
}

std::vector<std::string> Checkpoint::globals() const {
  std::vector<std::string> names;
  for (const auto& global : manifest_->graph.globals()) {
    names.push_back(fmt::format("{}.{}", global.module, global.name));
  }
  std::ranges::sort(names);
  return names;
}

const std::map<std::string, std::string>& Checkpoint::metadata() const {
  return manifest_->metadata;
}

Weights Checkpoint::load(const LoadOptions& options) const {
  return naming_file(manifest_->name, [&] { return load_weights(*manifest_, options); });
}

Converted Checkpoint::convert(const std::filesystem::path& path,
                              const ConvertOptions& options) const {
  return naming_file(manifest_->name, [&] { return convert_manifest(*manifest_, path, options); });
}

TransferStats Checkpoint::verify(const TransferOptions& options) const {
  std::vector<Block> blocks;
  blocks.reserve(manifest_->storages.size());
  for (std::uint32_t id = 0; id < manifest_->storages.size(); ++id) {
    blocks.push_back(
        {.storage = id, .device = 0, .size_bytes = manifest_->storages[id].extent.size_bytes});
  }
  const std::array<Device*, 1> nowhere{};
  return naming_file(manifest_->name,
                     [&] { return transfer(*manifest_, blocks, {}, nowhere, options); });
}

}  // namespace tensorlift
