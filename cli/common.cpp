#include <fmt/ranges.h>

#include "common.h"
#include "formats/open.h"
#include "platform/path.h"
#include "transfer/overflow.h"

namespace tensorlift::cli {

std::string count_of_tensors(std::size_t count) {
  return fmt::format("{} tensor{}", count, count == 1 ? "" : "s");
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

std::string printable_list(const std::vector<std::string>& texts) {
  return printable(fmt::format("{}", fmt::join(texts, ", ")));
}

Checkpoint open_checkpoint(const Arguments& arguments, const std::string& file) {
  const OpenOptions options{
      .verify = !arguments.no_verify, .variant = arguments.variant, .packed = arguments.packed};
  std::shared_ptr<const Manifest> manifest =
      arguments.open_url ? arguments.open_url(file, options) : nullptr;
  return CheckpointAccess::of(manifest ? std::move(manifest)
                                       : open_manifest(path_from_text(file), options));
}

std::string shown_name(const Checkpoint& checkpoint, const std::string& file) {
  return file.find("://") == std::string::npos ? file : CheckpointAccess::manifest(checkpoint).name;
}

void warn_of_overflow(const std::vector<std::string>& names, const Arguments& arguments) {
  if (!names.empty())
    print_error("tensorlift: warning: " + overflow_warning(names, arguments.dtype));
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

}  // namespace tensorlift::cli
