#include <set>

#include "common.h"
#include "platform/process.h"

namespace tensorlift::cli {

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
  const auto checkpoint = open_checkpoint(arguments, arguments.file);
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
    return print_json({{"file", shown_name(checkpoint, arguments.file)},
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

}  // namespace tensorlift::cli
