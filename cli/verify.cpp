
#include "common.h"
#include "survey/survey.h"

namespace tensorlift::cli {

void verify(const Arguments& arguments) {
  const auto start = Clock::now();
  const Checkpoint checkpoint = open_checkpoint(arguments, arguments.file);
  const std::string name = shown_name(checkpoint, arguments.file);
  std::vector<std::pair<std::string, NotFinite>> found;
  const TransferStats stats = [&] {
    ProgressBar bar;
    TransferStats checked = checkpoint.verify({.progress = bar.callback()});
    if (arguments.finite) {
      found = find_not_finite(CheckpointAccess::manifest(checkpoint),
                              {.verify = false, .progress = bar.callback()});
    }
    return checked;
  }();
  if (arguments.json) {
    Json report = {{"file", name},
                   {"bytes", stats.read_bytes},
                   {"verified_bytes", stats.verified_bytes},
                   {"seconds", seconds_since(start)}};
    if (arguments.finite) report["not_finite"] = Json::array();
    for (const auto& [tensor, counts] : found) {
      report["not_finite"].push_back(
          {{"name", tensor}, {"nans", counts.nans}, {"infinities", counts.infinities}});
    }
    print_json(report);
  } else if (!found.empty()) {
    std::vector<std::vector<std::string>> rows = {{"NAME", "NAN", "INFINITE"}};
    for (const auto& [tensor, counts] : found) {
      rows.push_back(
          {printable(tensor), std::to_string(counts.nans), std::to_string(counts.infinities)});
    }
    print_table(rows);
    fmt::print("\n{}: values that are not finite, in {}\n", printable_path(name),
               count_of_tensors(found.size()));
  } else {
    const std::uint64_t unchecked = stats.read_bytes - stats.verified_bytes;
    fmt::print("{}: OK: the structure is sound, {}and {} passed checksums{}\n",
               printable_path(name), arguments.finite ? "all values are finite, " : "",
               human_bytes(stats.verified_bytes),
               unchecked == 0
                   ? ""
                   : fmt::format("; {} is readable but has no checksum", human_bytes(unchecked)));
  }
  if (!found.empty()) throw Finding();
}

}  // namespace tensorlift::cli
