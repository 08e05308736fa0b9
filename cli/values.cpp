#include <bit>
#include <cmath>
#include <set>

#include "manifest/index.h"
#include "values.h"

namespace tensorlift::cli {
namespace {

class ValueRenderer {
 public:
  explicit ValueRenderer(const pickle::Graph& graph) : graph_(graph) {}

  // NOLINTNEXTLINE(misc-no-recursion): to a bounded depth.
  Json render(NodeId node, int depth = 0) {
    if (depth > kMostDepth || !spend(1)) return kCut;
    if (is_scalar(graph_, node)) return scalar(node);
    const Kind kind = graph_.kind(node);
    const auto callee = graph_.callee(node);
    std::vector<pickle::Item> items = graph_.items(node);
    spend(items.size());
    if (items.empty() && graph_.state(node) != kNone) return render(graph_.state(node), depth + 1);
    if (items.empty() && callee && !graph_.arguments(node).empty()) {  // Such as a path, or a set.
      const auto arguments = graph_.arguments(node);
      return {{fmt::format("{}.{}", callee->module, callee->name),
               render(arguments.size() == 1 ? arguments[0] : graph_.operands(node)[1], depth + 1)}};
    }
    const bool is_mapping =
        items.empty() ? kind == Kind::dict || callee.has_value() : items[0].key != kNone;
    Json::object_t members;
    Json::array_t elements;
    for (const pickle::Item& item : items) {
      if (is_mapping && item.key != kNone) {
        const Json key = render(item.key, depth + 1);
        members.push_back({key.is_string() ? key.get<std::string>() : compact(key),
                           render(item.value, depth + 1)});
      } else {
        elements.push_back(render(item.value, depth + 1));
      }
      if (left_ == 0) break;
    }
    return is_mapping ? Json(std::move(members)) : Json(std::move(elements));
  }

 private:
  using Kind = pickle::Kind;

  static constexpr int kMostDepth = 16;
  static constexpr std::size_t kMostTextBytes = 4096;
  static constexpr const char* kCut = "...";

  // A pickle can name one value many times over, or hold itself.
  bool spend(std::size_t steps) {
    left_ -= std::min(left_, steps);
    return left_ != 0;
  }

  Json scalar(NodeId node) {
    if (const auto name = graph_.as_global(node))
      return text(fmt::format("{}.{}", name->module, name->name));
    const std::int64_t value = graph_.value(node);
    switch (graph_.kind(node)) {
      case Kind::none: return {};
      case Kind::boolean: return value != 0;
      case Kind::integer: return value;
      case Kind::real: {
        const auto real = std::bit_cast<double>(value);
        return std::isfinite(real) ? Json(real) : Json(fmt::format("{}", real));
      }
      case Kind::string:
      case Kind::escaped_string:
      case Kind::python2_string:
      case Kind::decimal_integer: return text(graph_.text(node));
      case Kind::binary_integer: return long_integer(graph_.text(node));
      case Kind::extension: return kCut;
      default: return fmt::format("<{} bytes>", graph_.text(node).size());
    }
  }

  // A seed often takes all 64 bits, and so a ninth byte for its sign.
  static Json long_integer(std::string_view bytes) {
    if (bytes.size() == 9 && bytes.back() == 0) return field<std::uint64_t>(bytes, 0);
    return fmt::format("<an integer of {} bytes>", bytes.size());
  }

  Json text(std::string_view whole) {
    spend(whole.size() / 16);
    return std::string(whole.substr(0, kMostTextBytes)) +
           (whole.size() > kMostTextBytes ? kCut : "");
  }

  const pickle::Graph& graph_;
  std::size_t left_ = 1'000'000;
};

}  // namespace

Json::object_t plain_values(const Manifest& manifest, const std::vector<bool>& matched) {
  const auto& entries = manifest.index().entries;
  std::vector<bool> has_tensor(entries.size());
  for (std::size_t i = entries.size(); i-- > 0;) {
    if (entries[i].is_tensor) has_tensor[i] = true;
    if (has_tensor[i] && entries[i].parent != kNone) has_tensor[entries[i].parent] = true;
  }
  ValueRenderer renderer(manifest.graph);
  Json::object_t values;
  std::set<std::string_view> names;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = entries[i];
    if (has_tensor[i] || !matched[i] || (i == 0 && entry.is_prunable)) continue;
    const std::uint32_t parent = entry.parent;
    const bool is_outermost = parent == kNone || has_tensor[parent] || !matched[parent] ||
                              (parent == 0 && entries[0].is_prunable);
    // Such as a state dict's _metadata, or a module's tables of hooks.
    const bool is_private =
        entry.operand_id == kNone && entry.name.substr(entry.name.rfind('.') + 1).starts_with('_');
    if (is_outermost && !is_private && names.insert(entry.name).second) {
      values.push_back({entry.name, renderer.render(entry.node)});
    }
  }
  return values;
}

}  // namespace tensorlift::cli
