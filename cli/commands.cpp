#include "commands.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <set>

#include "base/fail.h"
#include "formats/folder.h"
#include "formats/sharded/names.h"
#include "interruption.h"
#include "output.h"
#include "platform/path.h"
#include "platform/process.h"
#include "tensorlift/d3d12.h"
#include "tensorlift/tensorlift.h"
#include "transfer/overflow.h"

namespace tensorlift::cli {
namespace {

std::string count_of_tensors(std::size_t count) {
  return fmt::format("{} tensor{}", count, count == 1 ? "" : "s");
}

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

std::string printable_list(const std::vector<std::string>& texts) {
  return printable(fmt::format("{}", fmt::join(texts, ", ")));
}

Checkpoint open_checkpoint(const Arguments& arguments) {
  return Checkpoint::open(path_from_text(arguments.file),
                          {.verify = !arguments.no_verify, .variant = arguments.variant});
}

void warn_of_overflow(const std::vector<std::string>& names, const Arguments& arguments) {
  if (!names.empty())
    print_error("tensorlift: warning: " + overflow_warning(names, arguments.dtype));
}

// Another checkpoint in the folder is not ours to remove, but may be the one that gets loaded.
void warn_if_outranked(const std::filesystem::path& output, const Converted& converted) {
  const VariantName name = split_variant(path_text(output.filename()));
  if (!is_standard_name(name.plain)) return;
  std::filesystem::path chosen;
  try {
    chosen = find_checkpoint(output.parent_path() / ".", name.variant).filename();
  } catch (const Error&) {
    return;  // Then nothing else is loaded from it either.
  }
  if (std::ranges::any_of(converted.files,
                          [&](const auto& file) { return file.filename() == chosen; }))
    return;
  print_error(fmt::format("tensorlift: warning: a load of the folder takes {} instead",
                          quote(path_text(chosen))));
}

std::vector<std::string> path_texts(const std::vector<std::filesystem::path>& paths) {
  std::vector<std::string> texts;
  texts.reserve(paths.size());
  for (const auto& path : paths) texts.push_back(path_text(path));
  return texts;
}

LoadOptions load_options(const Arguments& arguments) {
  LoadOptions options;
  std::vector<std::string> rules = arguments.map;
  if (!arguments.device.empty()) rules.push_back(arguments.device);
  if (!rules.empty()) options.map_location = fmt::format("{}", fmt::join(rules, ","));
  if (!arguments.dtype.empty()) options.dtype = parse_dtype(arguments.dtype);
  if (!arguments.keys.empty()) options.keys = arguments.keys;
  if (!arguments.host_budget.empty()) {
    options.transfer.host_budget = parse_size(arguments.host_budget);
  }
  options.transfer.verify = !arguments.no_verify;
  options.compare = arguments.compare;
  return options;
}

// Adds what other programs know a Direct3D adapter by to `fields`, and returns it as text.
std::string identify(const DeviceInfo& device, Json& fields) {
  fields["luid"] = fields["onnxruntime_device_id"] = Json();
  for (const D3D12Adapter& adapter : list_d3d12_adapters()) {
    if (adapter.device.name != device.name || !adapter.luid || !adapter.onnxruntime_device_id)
      continue;
    const std::string luid = fmt::format("{:#018x}", *adapter.luid);
    fields["luid"] = luid;
    fields["onnxruntime_device_id"] = *adapter.onnxruntime_device_id;
    return fmt::format(" (LUID {}, ONNX Runtime's device_id {})", luid,
                       *adapter.onnxruntime_device_id);
  }
  return "";
}

}  // namespace

void inspect(const Arguments& arguments) {
  const auto checkpoint = open_checkpoint(arguments);
  const std::vector<TensorInfo> tensors = checkpoint.tensors();
  if (arguments.json) {
    Json listed = Json::array();
    for (const TensorInfo& tensor : tensors) {
      listed.push_back({{"name", tensor.name},
                        {"dtype", to_string(tensor.dtype)},
                        {"shape", tensor.shape},
                        {"device", tensor.saved_device},
                        {"size_bytes", tensor.size_bytes},
                        {"storage", tensor.storage ? Json(*tensor.storage) : Json()}});
    }
    // An ordered object searches its keys at each insertion; these are unique already.
    const auto& metadata = checkpoint.metadata();
    return print_json({{"file", arguments.file},
                       {"format", to_string(checkpoint.format())},
                       {"data_bytes", checkpoint.data_bytes()},
                       {"saved_devices", checkpoint.saved_devices()},
                       {"globals", checkpoint.globals()},
                       {"metadata", Json::object_t(metadata.begin(), metadata.end())},
                       {"tensors", std::move(listed)}});
  }
  std::vector<std::vector<std::string>> rows = {{"NAME", "DTYPE", "SHAPE", "DEVICE", "SIZE"}};
  for (const TensorInfo& tensor : tensors) {
    rows.push_back({printable(tensor.name), std::string(to_string(tensor.dtype)),
                    fmt::format("{}", tensor.shape), printable(tensor.saved_device),
                    human_bytes(tensor.size_bytes)});
  }
  print_table(rows);
  fmt::print("\n{}: {} format, {}, {}\n", printable_path(arguments.file),
             to_string(checkpoint.format()), count_of_tensors(tensors.size()),
             human_bytes(checkpoint.data_bytes()));
  if (const auto globals = checkpoint.globals(); !globals.empty()) {
    fmt::print("globals: {}\n", printable_list(globals));
  }
  for (const auto& [key, value] : checkpoint.metadata()) {
    fmt::print("metadata: {} = {}\n", quote(key), quote(value));
  }
}

void load(const Arguments& arguments) {
  LoadOptions options = load_options(arguments);
  // Starting a driver can take longer than the load, and says nothing of its rate.
  double opening_seconds = 0;
  options.open_device = [&](std::string_view name) {
    const auto start = Clock::now();
    auto device = open_device(name);
    opening_seconds += seconds_since(start);
    return device;
  };
  const auto start = Clock::now();
  const auto checkpoint = open_checkpoint(arguments);
  if (options.map_location.misses_all(checkpoint.saved_devices())) {
    fmt::print(stderr, "tensorlift: warning: no --map rule matches; the file was saved from {}\n",
               quote_list(checkpoint.saved_devices()));
  }
  const Weights weights = [&] {
    ProgressBar bar;
    options.transfer.progress = bar.callback();
    return checkpoint.load(options);
  }();
  const double seconds = seconds_since(start) - opening_seconds - weights.stats.compare_seconds;
  warn_of_overflow(weights.stats.overflowed, arguments);

  std::set<std::string> devices;
  for (const Tensor& tensor : weights.tensors) {
    devices.insert(tensor.device ? tensor.device->caps().name : "meta");
  }
  const TransferStats& stats = weights.stats;
  const double rate = static_cast<double>(stats.read_bytes) / seconds;
  if (arguments.json) {
    return print_json({{"file", arguments.file},
                       {"devices", devices},
                       {"tensors", weights.tensors.size()},
                       {"bytes", stats.read_bytes},
                       {"verified_bytes", stats.verified_bytes},
                       {"direct_bytes", stats.direct_bytes},
                       {"compared_bytes", stats.compared_bytes},
                       {"seconds", seconds},
                       {"bytes_per_second", rate},
                       {"peak_host_bytes", peak_resident_bytes()},
                       {"threads", stats.threads}});
  }
  print_table(
      {{"device", printable_list({devices.begin(), devices.end()})},
       {"tensors", fmt::format("{} ({}, {} of it checksummed)", weights.tensors.size(),
                               human_bytes(stats.read_bytes), human_bytes(stats.verified_bytes))},
       {"time", fmt::format("{:.3f} s", seconds)},
       {"rate", fmt::format("{:.2f} GB/s", rate / 1e9)},
       {"peak host RAM", human_bytes(peak_resident_bytes())}});
  if (arguments.compare) {
    fmt::print("read back {}: equal to the file\n", human_bytes(stats.compared_bytes));
  }
}

void verify(const Arguments& arguments) {
  const auto start = Clock::now();
  const TransferStats stats = [&] {
    ProgressBar bar;
    return open_checkpoint(arguments).verify({.progress = bar.callback()});
  }();
  if (arguments.json) {
    return print_json({{"file", arguments.file},
                       {"bytes", stats.read_bytes},
                       {"verified_bytes", stats.verified_bytes},
                       {"seconds", seconds_since(start)}});
  }
  const std::uint64_t unchecked = stats.read_bytes - stats.verified_bytes;
  fmt::print("{}: OK: the structure is sound, and {} passed checksums{}\n",
             printable_path(arguments.file), human_bytes(stats.verified_bytes),
             unchecked == 0
                 ? ""
                 : fmt::format("; {} is readable but has no checksum", human_bytes(unchecked)));
}

void convert(const Arguments& arguments) {
  const LoadOptions common = load_options(arguments);
  ConvertOptions options{.dtype = common.dtype, .key = arguments.key, .transfer = common.transfer};
  if (!arguments.max_shard_size.empty())
    options.max_shard_bytes = parse_size(arguments.max_shard_size);
  const Converted converted = [&] {
    const Checkpoint checkpoint = open_checkpoint(arguments);
    const Interruption interruption;  // Where new files have names, they must be removed.
    ProgressBar bar;
    options.transfer.progress = Interruption::cancelling(bar.callback());
    return checkpoint.convert(path_from_text(arguments.output), options);
  }();
  warn_of_overflow(converted.overflowed, arguments);
  warn_if_outranked(path_from_text(arguments.output), converted);
  const std::vector<std::string> files = path_texts(converted.files);
  if (arguments.json) {
    return print_json(
        {{"files", files}, {"tensors", converted.tensors}, {"bytes", converted.size_bytes}});
  }
  fmt::print("wrote {}, {}, to {}\n", count_of_tensors(converted.tensors),
             human_bytes(converted.size_bytes),
             printable_path(fmt::format("{}", fmt::join(files, ", "))));
  if (converted.removed.empty()) return;
  fmt::print("removed the rest of the old checkpoint: {}\n",
             printable_path(fmt::format("{}", fmt::join(path_texts(converted.removed), ", "))));
}

void devices(const Arguments& arguments) {
  Json backends = Json::array();
  std::vector<std::vector<std::string>> rows = {{"DEVICE", "MEMORY", "DESCRIPTION"}};
  for (const BackendInfo& backend : list_backends()) {
    Json listed = Json::array();
    for (const DeviceInfo& device : backend.devices) {
      listed.push_back({{"name", device.name},
                        {"description", device.description},
                        {"memory_bytes", device.memory_bytes}});
      const std::string more = backend.name == "d3d12" ? identify(device, listed.back()) : "";
      rows.push_back(
          {device.name, human_bytes(device.memory_bytes), printable(device.description) + more});
    }
    const bool available = !backend.devices.empty();
    if (!available)
      rows.push_back({backend.name, "-", "unavailable: " + backend.unavailable_reason});
    backends.push_back(
        {{"name", backend.name},
         {"devices", std::move(listed)},
         {"unavailable_reason", available ? Json() : Json(backend.unavailable_reason)}});
  }
  if (arguments.json) return print_json({{"backends", std::move(backends)}});
  print_table(rows);
}

}  // namespace tensorlift::cli
