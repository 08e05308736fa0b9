#include <fmt/ranges.h>
#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "api/load.h"
#include "common.h"
#include "manifest/index.h"
#include "placement/selection.h"
#include "values.h"

namespace tensorlift::cli {
namespace {

struct Total {
  std::size_t tensors = 0;
  std::uint64_t parameters = 0;
  std::uint64_t size_bytes = 0;
};

using Totals = std::map<std::string, Total>;

// Tied tensors count once.
struct Summary {
  explicit Summary(const std::vector<TensorInfo>& tensors) {
    std::set<std::tuple<std::size_t, std::uint64_t, std::vector<std::int64_t>>> seen;
    for (const TensorInfo& tensor : tensors) {
      if (tensor.storage && !seen.emplace(*tensor.storage, tensor.offset, tensor.shape).second)
        continue;
      std::uint64_t count = 1;
      for (const std::int64_t size : tensor.shape) count *= static_cast<std::uint64_t>(size);
      const std::string type =
          tensor.stored_type.empty() ? std::string(to_string(tensor.dtype)) : tensor.stored_type;
      for (Total* total :
           {&all, &by_dtype[type], &by_key[tensor.name.substr(0, tensor.name.find('.'))]}) {
        *total = {total->tensors + 1, total->parameters + count,
                  total->size_bytes + tensor.size_bytes};
      }
    }
  }

  Total all;
  Totals by_dtype;
  Totals by_key;
};

// An ordered object searches its keys at each insertion; these are unique already.
Json::object_t totals_as_json(const Totals& totals) {
  Json::object_t listed;
  for (const auto& [name, total] : totals) {
    listed.push_back({name,
                      {{"tensors", total.tensors},
                       {"parameters", total.parameters},
                       {"size_bytes", total.size_bytes}}});
  }
  return listed;
}

Json tensors_as_json(const std::vector<TensorInfo>& tensors) {
  Json listed = Json::array();
  for (const TensorInfo& tensor : tensors) {
    listed.push_back({{"name", tensor.name},
                      {"dtype", to_string(tensor.dtype)},
                      {"shape", tensor.shape},
                      {"device", tensor.saved_device},
                      {"size_bytes", tensor.size_bytes},
                      {"storage", tensor.storage ? Json(*tensor.storage) : Json()}});
    if (!tensor.stored_type.empty()) listed.back()["stored_type"] = tensor.stored_type;
  }
  return listed;
}

constexpr std::size_t kMostShownRows = 40;

void print_rest(std::size_t count) {
  if (count > kMostShownRows)
    fmt::print("and {} more, which --json lists\n", count - kMostShownRows);
}

void print_totals(const char* title, const Totals& totals) {
  if (totals.empty()) return;
  std::vector<std::vector<std::string>> rows = {{title, "TENSORS", "PARAMETERS", "SIZE"}};
  for (const auto& [name, total] : totals) {
    if (rows.size() > kMostShownRows) break;
    rows.push_back({printable(name), std::to_string(total.tensors),
                    std::to_string(total.parameters), human_bytes(total.size_bytes)});
  }
  fmt::print("\n");
  print_table(rows);
  print_rest(totals.size());
}

void print_tensors(const std::vector<TensorInfo>& tensors) {
  std::vector<std::vector<std::string>> rows = {{"NAME", "DTYPE", "SHAPE", "DEVICE", "SIZE"}};
  for (const TensorInfo& tensor : tensors) {
    const std::string stored = tensor.stored_type.empty() ? "" : " (" + tensor.stored_type + ")";
    rows.push_back({printable(tensor.name), std::string(to_string(tensor.dtype)) + stored,
                    fmt::format("{}", tensor.shape), printable(tensor.saved_device),
                    human_bytes(tensor.size_bytes)});
  }
  print_table(rows);
}

void print_values(const Json::object_t& values) {
  constexpr std::size_t kMostShownBytes = 200;
  std::size_t count = 0;
  for (const auto& [name, value] : values) {
    if (++count > kMostShownRows) break;
    const std::string text = compact(value);
    fmt::print("value: {} = {}{}\n", quote(name), text.substr(0, kMostShownBytes),
               text.size() > kMostShownBytes ? "..." : "");
  }
  print_rest(values.size());
}

}  // namespace

void inspect(const Arguments& arguments) {
  const Checkpoint checkpoint = open_checkpoint(arguments, arguments.file);
  const Manifest& manifest = CheckpointAccess::manifest(checkpoint);
  const std::string name = shown_name(checkpoint, arguments.file);
  const std::vector<bool> matched = naming_file(manifest.name, [&] {
    return match_keys(manifest,
                      arguments.keys.empty() ? std::vector<std::string>{""} : arguments.keys);
  });
  std::vector<TensorInfo> tensors;
  std::size_t number = 0;
  for (const Entry& entry : manifest.index().entries) {
    if (matched[number++] && entry.dense != kNone)
      tensors.push_back(describe_tensor(manifest, entry));
  }
  const Summary summary(tensors);
  Json::object_t values = plain_values(manifest, matched);
  if (arguments.json) {
    const auto& metadata = checkpoint.metadata();
    return print_json({{"file", name},
                       {"format", to_string(checkpoint.format())},
                       {"data_bytes", checkpoint.data_bytes()},
                       {"parameters", summary.all.parameters},
                       {"by_dtype", totals_as_json(summary.by_dtype)},
                       {"by_key", totals_as_json(summary.by_key)},
                       {"saved_devices", checkpoint.saved_devices()},
                       {"globals", checkpoint.globals()},
                       {"metadata", Json::object_t(metadata.begin(), metadata.end())},
                       {"values", std::move(values)},
                       {"tensors", tensors_as_json(tensors)}});
  }
  print_tensors(tensors);
  print_totals("DTYPE", summary.by_dtype);
  print_totals("KEY", summary.by_key);
  fmt::print("\n{}: {} format, {}, {}\nparameters: {}\n", printable_path(name),
             to_string(checkpoint.format()), count_of_tensors(tensors.size()),
             human_bytes(arguments.keys.empty() ? checkpoint.data_bytes() : summary.all.size_bytes),
             summary.all.parameters);
  print_values(values);
  if (const auto globals = checkpoint.globals(); !globals.empty()) {
    fmt::print("globals: {}\n", printable_list(globals));
  }
  for (const auto& [key, value] : checkpoint.metadata()) {
    fmt::print("metadata: {} = {}\n", quote(key), quote(value));
  }
}

}  // namespace tensorlift::cli
