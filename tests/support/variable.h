// Sets an environment variable, for this process and its children, while the object lives.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace tensorlift::test {

class Variable {
 public:
  Variable(std::string_view name, std::string_view value);
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable();

 private:
  std::string name_;
  std::optional<std::string> before_;
};

}  // namespace tensorlift::test
