#include "formats/json.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "base/limits.h"
#include "source/cursor.h"

namespace tensorlift {
namespace {

using Type = JsonEvent::Type;

class JsonWalker final : public nlohmann::json::json_sax_t {
 public:
  JsonWalker(std::string_view what, const std::function<void(const JsonEvent&)>& visit)
      : what_(what), visit_(visit) {}

  bool null() override { return report({Type::null, path_}); }

  bool boolean(bool value) override { return report({Type::boolean, path_, {}, value ? 1U : 0U}); }

  bool number_integer(number_integer_t) override { return report({Type::other, path_}); }

  bool number_unsigned(number_unsigned_t value) override {
    return report({Type::count, path_, {}, value});
  }

  bool number_float(number_float_t, const string_t&) override {
    return report({Type::other, path_});
  }

  bool string(string_t& value) override { return report({Type::string, path_, value}); }

  bool binary(binary_t&) override { return report({Type::other, path_}); }

  bool start_object(std::size_t) override { return enter(Type::object); }

  bool start_array(std::size_t) override { return enter(Type::array); }

  bool key(string_t& value) override {
    path_.back() = value;
    return true;
  }

  bool end_object() override { return leave(); }

  bool end_array() override { return leave(); }

  bool parse_error(std::size_t position, const std::string&,
                   const nlohmann::json::exception&) override {
    if (position > size_bytes) corrupt("{} is truncated: its JSON stops short", what_);
    corrupt("{} is not valid JSON at its byte {}", what_, position);
  }

  std::uint64_t size_bytes = 0;

 private:
  bool report(const JsonEvent& event) {
    visit_(event);
    return true;
  }

  bool enter(Type type) {
    if (path_.size() >= limits::kJsonDepth) {
      fail(ErrorKind::limit, "{} nests deeper than the limit of {}", what_, limits::kJsonDepth);
    }
    visit_({type, path_});
    path_.emplace_back();
    return true;
  }

  bool leave() {
    path_.pop_back();
    return true;
  }

  std::string_view what_;
  const std::function<void(const JsonEvent&)>& visit_;
  std::vector<std::string> path_;
};

}  // namespace

std::string json_string(std::string_view text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::type_error&) {
    fail(ErrorKind::unsupported, "{} is not UTF-8, so JSON cannot hold it", quote(text));
  }
}

void walk_json(const Source& source, std::uint64_t offset, std::uint64_t size_bytes,
               std::string_view what, const std::function<void(const JsonEvent&)>& visit) {
  if (size_bytes > limits::kJsonBytes) {
    fail(ErrorKind::limit, "{} has {} bytes, over the limit of {}", what, size_bytes,
         limits::kJsonBytes);
  }
  JsonWalker walker(what, visit);
  walker.size_bytes = size_bytes;
  nlohmann::json::sax_parse(read_range(source, offset, size_bytes, what), &walker);
}

}  // namespace tensorlift
