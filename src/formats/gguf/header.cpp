#include "formats/gguf/header.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/limits.h"
#include "base/text.h"
#include "manifest/manifest.h"
#include "source/cursor.h"

namespace tensorlift::gguf {
namespace {

constexpr std::uint32_t kString = 8;
constexpr std::uint32_t kArray = 9;
constexpr std::uint64_t kUsualAlignment = 32;

class HeaderReader {
 public:
  explicit HeaderReader(const Source& source)
      : source_(source), cursor_(source, 0, source.size(), "the GGUF header") {}

  Header run() {
    read_version();
    const auto tensors = number<std::uint64_t>();
    const auto keys = number<std::uint64_t>();
    if (std::max(tensors, keys) > limits::kRecords) {
      fail(ErrorKind::limit, "the header is over the limit of {} tensors or keys",
           limits::kRecords);
    }
    for (std::uint64_t i = 0; i < keys; ++i) read_note();
    for (std::uint64_t i = 0; i < tensors; ++i) read_tensor();
    const std::uint64_t alignment = header_.count("general.alignment").value_or(kUsualAlignment);
    if (!std::has_single_bit(alignment)) corrupt("its alignment, {}, is no power of 2", alignment);
    const std::uint64_t start = round_up(cursor_.position(), alignment);
    for (Listed& tensor : header_.tensors) tensor.offset = checked_add(start, tensor.offset);
    return std::move(header_);
  }

 private:
  void read_version() {
    cursor_.take(4);
    header_.big_endian = cursor_.branch().take<std::uint16_t>() == 0;
    const auto version = number<std::uint32_t>();
    if (version != 2 && version != 3) {
      fail(ErrorKind::unsupported, "this is GGUF of version {}; 2 and 3 are known", version);
    }
  }

  void check_size(std::uint64_t more_bytes) const {
    if (more_bytes > source_.size() - cursor_.position()) {
      truncated("the GGUF header", checked_add(cursor_.position(), more_bytes), source_.size());
    }
    if (cursor_.position() + more_bytes > limits::kJsonBytes) {
      fail(ErrorKind::limit, "the GGUF header is over the limit of {} bytes", limits::kJsonBytes);
    }
  }

  template <class T>
  T number() {
    auto bytes = cursor_.take<std::array<std::byte, sizeof(T)>>();
    if (header_.big_endian) std::ranges::reverse(bytes);
    return std::bit_cast<T>(bytes);
  }

  std::string_view text() {
    const auto size_bytes = number<std::uint64_t>();
    check_size(size_bytes);
    return cursor_.take(size_bytes);
  }

  void read_note() {
    const std::string key(text());
    const auto [place, is_new] = header_.notes.try_emplace(key);
    if (!is_new) corrupt("the header has the key {} twice", quote(key));
    try {
      const auto type = number<std::uint32_t>();
      place->second.is_json = type != kString;
      if (type == kString) {
        place->second.text = text();
      } else {
        add_value(type, place->second.text, 0);
      }
    } catch (const Error& error) {
      throw error.about("key " + quote(key));
    }
  }

  // NOLINTNEXTLINE(misc-no-recursion): to a bounded depth.
  void add_value(std::uint32_t type, std::string& json, std::uint64_t depth) {
    if (type == kString) return add_text(text(), json);
    if (type != kArray) return add_number(type, json);
    if (depth == limits::kJsonDepth) {
      fail(ErrorKind::limit, "it is over the limit of {} nested arrays", limits::kJsonDepth);
    }
    const auto item_type = number<std::uint32_t>();
    const auto count = number<std::uint64_t>();
    check_size(count);
    json += '[';
    for (std::uint64_t i = 0; i < count; ++i) {
      if (i != 0) json += ',';
      add_value(item_type, json, depth + 1);
    }
    json += ']';
    check_size(0);
  }

  void add_number(std::uint32_t type, std::string& json) {
    const auto add = [&json](auto integer) { json += fmt::format_int(integer).c_str(); };
    switch (type) {
      case 0: return add(unsigned{number<std::uint8_t>()});
      case 1: return add(int{number<std::int8_t>()});
      case 2: return add(unsigned{number<std::uint16_t>()});
      case 3: return add(int{number<std::int16_t>()});
      case 4: return add(number<std::uint32_t>());
      case 5: return add(number<std::int32_t>());
      case 6: return add_real(number<float>(), json);
      case 7: json += number<std::uint8_t>() != 0 ? "true" : "false"; return;
      case 10: return add(number<std::uint64_t>());
      case 11: return add(number<std::int64_t>());
      case 12: return add_real(number<double>(), json);
      default: corrupt("the type of its value, {}, is unknown", type);
    }
  }

  // What JSON lacks is spelled as Python's json does.
  static void add_real(double value, std::string& json) {
    if (std::isnan(value)) {
      json += "NaN";
    } else if (std::isinf(value)) {
      json += value < 0 ? "-Infinity" : "Infinity";
    } else {
      const std::string digits = fmt::format("{}", value);
      json += digits;
      if (digits.find_first_of(".e") == std::string::npos) json += ".0";
    }
  }

  static void add_text(std::string_view bytes, std::string& json) {
    json += '"';
    for (const char c : bytes) {
      if (c == '"' || c == '\\') json += '\\';
      if (static_cast<unsigned char>(c) < ' ') {
        json += fmt::format("\\u{:04x}", static_cast<int>(c));
      } else {
        json += c;
      }
    }
    json += '"';
  }

  void read_tensor() {
    Listed& tensor = header_.tensors.emplace_back();
    tensor.name = text();
    const auto rank = number<std::uint32_t>();
    check_rank(rank);
    tensor.shape.resize(rank);
    for (std::size_t axis = rank; axis-- > 0;) {
      tensor.shape[axis] = static_cast<std::int64_t>(checked_add(number<std::uint64_t>(), 0));
    }
    tensor.type = number<std::uint32_t>();
    tensor.offset = number<std::uint64_t>();
  }

  const Source& source_;
  Cursor cursor_;
  Header header_;
};

}  // namespace

std::optional<std::uint64_t> Header::count(const std::string& key) const {
  const auto note = notes.find(key);
  if (note == notes.end()) return std::nullopt;
  const auto value = parse_number<std::uint32_t>(note->second.text);
  if (!value) corrupt("the key {} is not a count", quote(key));
  return *value;
}

Header read_header(const Source& source) {
  return HeaderReader(source).run();
}

}  // namespace tensorlift::gguf
