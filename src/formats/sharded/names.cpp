#include "formats/sharded/names.h"

#include <fmt/format.h>

namespace tensorlift {
namespace {

std::size_t extension_at(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return dot == std::string_view::npos || dot == 0 ? name.size() : dot;
}

// Where the digits that end at `end` begin.
std::size_t digits_before(std::string_view name, std::size_t end) {
  return name.substr(0, end).find_last_not_of("0123456789") + 1;
}

}  // namespace

std::string add_variant(std::string_view name, std::string_view variant) {
  if (variant.empty()) return std::string(name);
  const std::size_t dot = extension_at(name);
  return fmt::format("{}.{}{}", name.substr(0, dot), variant, name.substr(dot));
}

VariantName split_variant(std::string_view name) {
  const std::string_view stem = name.substr(0, extension_at(name));
  const std::string_view extension = name.substr(stem.size());
  const std::size_t dot = extension_at(stem);
  if (dot == stem.size() || (extension != ".safetensors" && extension != ".bin")) {
    return {std::string(name), ""};
  }
  return {fmt::format("{}{}", stem.substr(0, dot), extension), std::string(stem.substr(dot + 1))};
}

std::optional<std::string> name_behind_index(std::string_view name) {
  constexpr std::string_view kMark = ".index.";
  const std::size_t mark = name.rfind(kMark);
  if (mark == std::string_view::npos || !name.ends_with(".json")) return std::nullopt;
  const std::string_view rest = name.substr(mark + kMark.size());
  return add_variant(name.substr(0, mark), rest == "json" ? "" : rest.substr(0, rest.rfind('.')));
}

std::string shard_name(std::string_view name, std::size_t number, std::size_t count) {
  const std::size_t dot = extension_at(name);
  return fmt::format("{}-{:05}-of-{:05}{}", name.substr(0, dot), number, count, name.substr(dot));
}

std::optional<std::string> name_behind_shard(std::string_view name) {
  constexpr std::string_view kMark = "-of-";
  constexpr std::size_t kLeastDigits = 3;
  const std::size_t mark = name.rfind(kMark);
  if (mark == std::string_view::npos) return std::nullopt;
  const std::size_t begin = digits_before(name, mark);
  const std::size_t end = std::min(name.find('.', mark), name.size());
  if (begin == 0 || name[begin - 1] != '-' || mark - begin < kLeastDigits ||
      digits_before(name, end) != mark + kMark.size() || end == mark + kMark.size()) {
    return std::nullopt;
  }
  return fmt::format("{}{}", name.substr(0, begin - 1), name.substr(end));
}

}  // namespace tensorlift
