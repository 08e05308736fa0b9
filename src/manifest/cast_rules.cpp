#include "manifest/cast_rules.h"

#include <algorithm>
#include <array>
#include <unordered_set>

#include "base/dtype_traits.h"
#include "base/text.h"

namespace tensorlift {
namespace {

// They belong to an attention layer, whose quantized weights lie one level further down.
constexpr auto kAttentionScales =
    std::to_array<std::string_view>({"q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"});

std::string last_part(std::string_view name) {
  return lowercase(name.substr(name.rfind('.') + 1));
}

std::string_view owner_of(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

// Such as "weight_scale_inv", "scale_input" or "scales", but not "upscaler".
bool is_named_scale(std::string_view name) {
  const std::string part = last_part(name);
  for (std::string_view rest = part; !rest.empty();) {
    const std::string_view word = take_until(rest, '_');
    if (word == "scale" || word == "scales") return true;
  }
  return false;
}

// float8 and float4, and the matrices of bytes that hold int8 or packed weights.
bool can_be_quantized(const Dense& dense) {
  if (element_bytes(dense.dtype) != 1 || dense.dtype == DType::boolean) return false;
  return dense.dtype <= DType::float4_e2m1fn_x2 || dense.rank >= 2;
}

// These have no sign, and exist only to scale blocks of other values.
bool is_scale_dtype(DType dtype) {
  return dtype == DType::float8_e8m0fnu || dtype == DType::float8_e5m3fnu;
}

}  // namespace

bool is_step_count(const Manifest& manifest, const Entry& entry) {
  return manifest.tensors[entry.dense].count == 1 && last_part(entry.name) == "step";
}

std::vector<bool> find_counts_and_scales(const Manifest& manifest) {
  std::vector<bool> found(manifest.tensors.size());
  // Most checkpoints have no candidate, and so need no names.
  if (std::ranges::none_of(manifest.tensors, [](const Dense& dense) {
        return can_be_quantized(dense) || (dense.count == 1 && is_cast_source(dense.dtype));
      })) {
    return found;
  }
  const auto& entries = manifest.index().entries;
  std::unordered_set<std::string_view> quantized;  // The weights, and what holds them.
  for (const Entry& entry : entries) {
    if (entry.dense == kNone || !can_be_quantized(manifest.tensors[entry.dense])) continue;
    if (is_named_scale(entry.name) || is_scale_dtype(manifest.tensors[entry.dense].dtype)) continue;
    quantized.insert({entry.name, owner_of(entry.name)});
  }
  const auto is_scale = [&](const Entry& entry) {
    if (is_scale_dtype(manifest.tensors[entry.dense].dtype))
      return !quantized.empty() || is_named_scale(entry.name);
    if (quantized.empty() || !is_named_scale(entry.name)) return false;
    return quantized.contains(owner_of(entry.name)) ||
           std::ranges::count(kAttentionScales, last_part(entry.name)) != 0;
  };
  for (const Entry& entry : entries) {
    if (entry.dense == kNone || manifest.tensors[entry.dense].reference == kNone) continue;
    if (is_step_count(manifest, entry) || is_scale(entry)) {
      found[manifest.references[manifest.tensors[entry.dense].reference].first_user] = true;
    }
  }
  for (std::size_t id = 0; id < found.size(); ++id) {  // A reference is cast as a whole.
    const std::uint32_t reference = manifest.tensors[id].reference;
    if (reference != kNone) found[id] = found[manifest.references[reference].first_user];
  }
  return found;
}

}  // namespace tensorlift
