// Looks at the values of tensors, a piece at a time.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "manifest/manifest.h"
#include "survey/numbers.h"

namespace tensorlift {

struct TensorDifference {
  TensorInfo first;
  TensorInfo second;
  bool is_compared = false;         // Its values. That takes one shape, and dtypes that allow it.
  std::optional<double> largest{};  // Empty for packed values, which are only equal or not.
};

struct Differences {
  std::vector<std::string> only_in_first;
  std::vector<std::string> only_in_second;
  std::vector<TensorDifference> tensors;  // Those that differ, in the first's order.
  std::vector<std::string> uncompared;    // Their values are not all in their storages.
  std::size_t equal = 0;

  bool any() const { return !only_in_first.empty() || !only_in_second.empty() || !tensors.empty(); }
};

Differences find_differences(const Manifest& first, const Manifest& second,
                             const TransferOptions& options);

// The tensors that hold any.
std::vector<std::pair<std::string, NotFinite>> find_not_finite(const Manifest& manifest,
                                                               const TransferOptions& options);

}  // namespace tensorlift
