#include "pickle/cost_meter.h"

#include <algorithm>

#include "base/limits.h"

namespace tensorlift::pickle {
namespace {

std::uint32_t saturate(std::uint64_t count) {
  return static_cast<std::uint32_t>(std::min<std::uint64_t>(count, kNone));
}

}  // namespace

std::uint64_t CostMeter::hash_cost(NodeId node) const {
  const Kind kind = graph_.kind(node);
  const bool rehashed =
      kind == Kind::tuple || kind == Kind::binary_integer || kind == Kind::decimal_integer;
  return rehashed ? costs_[node - first_].values : 1;
}

// Arguments and states are tuples, and what gets copied is their items.
std::uint64_t CostMeter::copy_cost(NodeId node) const {
  std::uint64_t values = costs_[node - first_].values;
  for (const NodeId item : graph_.tuple_items(node)) values += costs_[item - first_].values;
  return values;
}

void CostMeter::charge_next(std::uint64_t pickle_bytes) {
  const auto node = static_cast<NodeId>(first_ + costs_.size());
  const Kind kind = graph_.kind(node);
  const auto operands = graph_.operands(node);
  Cost cost;
  std::uint64_t values = 1;
  if (has_text(kind)) {
    values += graph_.text(node).size() / 8;
  } else if (kind == Kind::tuple || kind == Kind::frozen_set) {
    for (const NodeId item : operands) {
      values += hash_cost(item);
      cost.tuple_depth = std::max(cost.tuple_depth, costs_[item - first_].tuple_depth);
    }
    if (++cost.tuple_depth > limits::kTupleDepth) {
      fail(ErrorKind::limit, "tuples nest deeper than the limit of {}", limits::kTupleDepth);
    }
    if (kind == Kind::frozen_set) spent_ += values;
  } else if (kind == Kind::set_state) {
    spent_ += copy_cost(operands[1]);
  } else if (is_edit(kind)) {
    std::uint64_t added = 0;
    const std::size_t step = kind == Kind::set_items ? 2 : 1;
    for (std::size_t i = 1; i < operands.size(); i += step) added += hash_cost(operands[i]);
    Cost& target = costs_[operands[0] - first_];
    target.values = saturate(target.values + added);
    if (kind != Kind::append) spent_ += added;
  } else if (!operands.empty()) {
    for (const NodeId operand : operands) spent_ += copy_cost(operand);
    // The result may be as large as its largest argument, as in set(list) or encode(text).
    for (const NodeId argument : graph_.tuple_items(operands.back())) {
      values = std::max<std::uint64_t>(values, costs_[argument - first_].values);
    }
  }
  cost.values = saturate(values);
  costs_.push_back(cost);
  if (spent_ > limits::kReuseFreeValues + (limits::kReuseRatio * pickle_bytes)) {
    fail(ErrorKind::limit,
         "the pickle reuses its values past the limit: {} bytes of it expand to {} values",
         pickle_bytes, spent_);
  }
}

}  // namespace tensorlift::pickle
