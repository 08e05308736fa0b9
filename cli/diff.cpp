#include <fmt/ranges.h>
#include <cmath>

#include "common.h"
#include "survey/survey.h"

namespace tensorlift::cli {
namespace {

Json difference_as_json(const TensorDifference& tensor) {
  Json largest;
  if (tensor.largest) largest = std::isinf(*tensor.largest) ? Json("inf") : Json(*tensor.largest);
  return {{"name", tensor.first.name},
          {"dtypes", {to_string(tensor.first.dtype), to_string(tensor.second.dtype)}},
          {"shapes", Json::array({tensor.first.shape, tensor.second.shape})},
          {"largest_difference", largest}};
}

std::string difference_as_text(const TensorDifference& tensor) {
  const auto& [a, b, is_compared, largest] = tensor;
  std::vector<std::string> parts;
  if (a.shape != b.shape) parts.push_back(fmt::format("shape {} against {}", a.shape, b.shape));
  if (a.dtype != b.dtype)
    parts.push_back(fmt::format("{} against {}", to_string(a.dtype), to_string(b.dtype)));
  if (a.storage.has_value() != b.storage.has_value()) parts.emplace_back("only one has data");
  if (largest) {
    parts.push_back(*largest == 0 ? "equal values"
                                  : fmt::format("values differ by up to {:g}", *largest));
  } else if (is_compared) {
    parts.emplace_back("values differ");
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

void print_differences(const Differences& found) {
  std::vector<std::vector<std::string>> rows = {{"NAME", "DIFFERENCE"}};
  for (const std::string& name : found.only_in_first)
    rows.push_back({printable(name), "only in A"});
  for (const std::string& name : found.only_in_second)
    rows.push_back({printable(name), "only in B"});
  for (const TensorDifference& tensor : found.tensors) {
    rows.push_back({printable(tensor.first.name), difference_as_text(tensor)});
  }
  if (found.any()) {
    print_table(rows);
    fmt::print("\n");
  }
  fmt::print("{} equal, {} different, {} only in A, {} only in B\n", count_of_tensors(found.equal),
             found.tensors.size(), found.only_in_first.size(), found.only_in_second.size());
  if (!found.uncompared.empty()) {
    fmt::print("not compared, since they are not plain dense tensors: {}\n",
               quote_list(found.uncompared));
  }
}

}  // namespace

void diff(const Arguments& arguments) {
  const Checkpoint first = open_checkpoint(arguments, arguments.file);
  const Checkpoint second = open_checkpoint(arguments, arguments.other);
  const Differences found = [&] {
    ProgressBar bar;
    return find_differences(CheckpointAccess::manifest(first), CheckpointAccess::manifest(second),
                            {.verify = !arguments.no_verify, .progress = bar.callback()});
  }();
  if (arguments.json) {
    Json different = Json::array();
    for (const TensorDifference& tensor : found.tensors)
      different.push_back(difference_as_json(tensor));
    print_json({{"files", Json::array({shown_name(first, arguments.file),
                                       shown_name(second, arguments.other)})},
                {"equal", found.equal},
                {"different", std::move(different)},
                {"only_in_a", found.only_in_first},
                {"only_in_b", found.only_in_second},
                {"uncompared", found.uncompared}});
  } else {
    print_differences(found);
  }
  if (found.any()) throw Finding();
}

}  // namespace tensorlift::cli
