// What a caller can ask of a load.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorlift/device.h"
#include "tensorlift/dtype.h"
#include "tensorlift/format.h"
#include "tensorlift/map_location.h"

namespace tensorlift {

struct TensorInfo;

inline constexpr std::uint64_t kDefaultHostBudget = std::uint64_t{64} << 20;
inline constexpr std::uint64_t kMinHostBudget = std::uint64_t{256} << 10;

// Parses "4096", "256MiB", "1.5 GB" and the like. Throws `invalid_argument`.
std::uint64_t parse_size(std::string_view text);

// Called on the thread that started the load: at the start, about twenty times a second, and at
// the end. Throw from it to cancel: the exception reaches the caller once no copy is in flight.
using ProgressFn = std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)>;

struct OpenOptions {
  bool verify = true;     // Check the checksums of the records that describe the tensors.
  std::string variant{};  // For a folder: "fp16" chooses model.fp16.safetensors, and so on.
  bool packed = false;    // Gives a GGUF file's blocks as uint8, and its 16-bit values as they are.
};

struct TransferOptions {
  std::uint64_t host_budget = kDefaultHostBudget;  // For staging and scratch together.
  bool verify = true;                              // Check CRC-32 where the file has it.
  // At most this many readers. Zero: the CPUs that this thread may run on, or more where readers
  // mostly wait, for a disk or a network.
  unsigned threads = 0;
  ProgressFn progress{};
};

// Pairs of a tensor's name, or a dotted prefix of names, and a device. The longest match wins, and
// the empty prefix matches everything.
using DeviceMap = std::vector<std::pair<std::string, std::string>>;

// `dtype` leaves alone step counts, the scales of quantized weights, and packed dtypes.
struct LoadOptions {
  MapLocation map_location{};
  DeviceMap device_map{};           // Overrides `map_location` for the names it matches.
  bool bookkeeping_on_cpu = false;  // RNG state and `step` counters saved from the CPU stay there.
  std::optional<DType> dtype{};     // Casts floating tensors: float64, 32, 16 or bfloat16.
  std::optional<std::vector<std::string>> keys{};  // Names, or dotted prefixes, to load.
  TransferOptions transfer{};
  // Turns a device's name into a device. Replace it to load onto a back end of your own.
  std::function<std::shared_ptr<Device>(std::string_view)> open_device = tensorlift::open_device;
  // Supplies the memory for a storage, given the first tensor that views it, as it will be loaded.
  // By default the device allocates it.
  std::function<Buffer(Device&, const TensorInfo&, std::uint64_t size_bytes)> allocate{};
  // After the load, reads every buffer back and compares it with the file. Progress starts again.
  bool compare = false;
};

struct ConvertOptions {
  std::optional<DType> dtype{};       // Casts floating tensors.
  std::string key{};                  // Takes only what lies below this name, and drops the prefix.
  std::uint64_t max_shard_bytes = 0;  // Zero: one file. A larger tensor gets a shard to itself.
  TransferOptions transfer{};         // Progress starts again with each shard.
  Format format = Format::safetensors;  // Or `zip`.
  std::vector<std::string> drop{};      // Names to leave out, each with all below it.
};

}  // namespace tensorlift
