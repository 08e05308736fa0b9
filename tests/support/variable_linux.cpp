#include <cstdlib>

#include "support/variable.h"

namespace tensorlift::test {

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread is at work between the steps of a test.
Variable::Variable(std::string_view name, std::string_view value) : name_(name) {
  if (const char* before = std::getenv(name_.c_str())) before_ = before;
  setenv(name_.c_str(), std::string(value).c_str(), 1);
}

Variable::~Variable() {
  if (before_) {
    setenv(name_.c_str(), before_->c_str(), 1);
  } else {
    unsetenv(name_.c_str());
  }
}

// NOLINTEND(concurrency-mt-unsafe)

}  // namespace tensorlift::test
