// Sets an environment variable, for this process and its children, while the object lives.
#pragma once

#include "platform/windows/win32.h"

namespace tensorlift::test {

class Variable {
 public:
  Variable(std::string_view name, std::string_view value) : name_(to_wide(name)) {
    SetEnvironmentVariableW(name_.c_str(), to_wide(value).c_str());
  }

  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;

  ~Variable() { SetEnvironmentVariableW(name_.c_str(), nullptr); }

 private:
  std::wstring name_;
};

}  // namespace tensorlift::test
