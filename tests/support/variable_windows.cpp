#include "platform/windows/win32.h"
#include "support/variable.h"

namespace tensorlift::test {

Variable::Variable(std::string_view name, std::string_view value) : name_(name) {
  const std::wstring before = environment_variable(name);
  if (!before.empty()) before_ = to_utf8(before);
  SetEnvironmentVariableW(to_wide(name).c_str(), to_wide(value).c_str());
}

Variable::~Variable() {
  SetEnvironmentVariableW(to_wide(name_).c_str(), before_ ? to_wide(*before_).c_str() : nullptr);
}

}  // namespace tensorlift::test
