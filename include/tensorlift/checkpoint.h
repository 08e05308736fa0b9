// Opening a checkpoint, listing it, and loading it onto devices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorlift/device.h"
#include "tensorlift/dtype.h"
#include "tensorlift/format.h"
#include "tensorlift/options.h"
#include "tensorlift/source.h"

namespace tensorlift {

struct Manifest;

// A dense array. A sparse or nested tensor is listed as its parts, such as "name.values".
struct TensorInfo {
  std::string name;  // The keys and indices that lead to it, joined by dots. Any bytes may occur.
  DType dtype = DType::uint8;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;   // In elements.
  std::uint64_t offset = 0;            // In elements, from the start of the storage.
  std::uint64_t size_bytes = 0;        // Of its elements, were they packed.
  std::optional<std::size_t> storage;  // Equal for tensors that share. Empty if saved on "meta".
  std::string saved_device;
  bool is_lazy = false;       // torch reads the stored values conjugated or negated.
  std::string stored_type{};  // In a GGUF file, such as "Q4_K". Otherwise empty.
};

// A loaded tensor. It keeps its memory alive, whatever becomes of the checkpoint and the file.
struct Tensor {
  TensorInfo info;                 // With the dtype and size after any cast.
  std::shared_ptr<Device> device;  // Null on "meta", where there is no data.
  Buffer buffer;                   // The whole storage.
};

struct TransferStats {
  std::uint64_t read_bytes = 0;      // Of tensor data, after inflation and before any cast.
  std::uint64_t verified_bytes = 0;  // The part of it that a checksum covered.
  std::uint64_t direct_bytes = 0;    // The part of it that bypassed the page cache.
  unsigned threads = 0;
  std::uint64_t compared_bytes = 0;  // The part of it that `LoadOptions::compare` read back.
  double compare_seconds = 0;
  std::vector<std::string> overflowed{};  // Tensors in which a cast made a finite value infinite.
};

struct Weights {
  std::vector<Tensor> tensors;  // In the file's order.
  TransferStats stats;

  // Searches linearly. Throws `invalid_argument` if there is no such tensor.
  const Tensor& at(std::string_view name) const;
};

struct Converted {
  std::vector<std::filesystem::path> files;  // With several shards, their index is the last.
  std::size_t tensors = 0;
  std::uint64_t size_bytes = 0;                  // Of the tensors.
  std::vector<std::string> overflowed{};         // As in TransferStats.
  std::vector<std::filesystem::path> removed{};  // What was left of the checkpoint it replaced.
};

// An open, validated checkpoint. It runs nothing from the file. Copies share it, and any thread may
// call any method, several at once. Every failure is an Error that names the file.
class Checkpoint {
 public:
  // Opens a file, a shard index or a folder that holds one, and reads no tensor data.
  static Checkpoint open(const std::filesystem::path& path, const OpenOptions& options = {});
  static Checkpoint open(const std::shared_ptr<Source>& source, const OpenOptions& options = {});

  Format format() const;
  std::vector<TensorInfo> tensors() const;

  // The bytes of all storages, each counted once.
  std::uint64_t data_bytes() const;

  // The devices that storages were saved from, in order of first use.
  const std::vector<std::string>& saved_devices() const;

  // The Python classes and functions that the file names, as "module.name", sorted.
  std::vector<std::string> globals() const;

  // The `__metadata__` of a safetensors file, or a GGUF file's keys. Values that are not strings
  // there, such as numbers and arrays, are given as JSON.
  const std::map<std::string, std::string>& metadata() const;

  // Blocks until every tensor is on its device. Devices are opened before any data is read. After a
  // failure, no copy is in flight and all memory is released.
  Weights load(const LoadOptions& options = {}) const;

  // Reads every storage, checks it against its checksum where it has one, and keeps nothing.
  TransferStats verify(const TransferOptions& options = {}) const;

  // Writes the tensors, and no other values, as safetensors; or everything in torch's zip format.
  // Once all is written, it takes the place of the checkpoint at `path`, sharded or not. Throws
  // `invalid_argument` if that is this checkpoint, and values would be lost.
  Converted convert(const std::filesystem::path& path, const ConvertOptions& options = {}) const;

 private:
  friend struct CheckpointAccess;

  explicit Checkpoint(std::shared_ptr<const Manifest> manifest) : manifest_(std::move(manifest)) {}

  std::shared_ptr<const Manifest> manifest_;
};

}  // namespace tensorlift
