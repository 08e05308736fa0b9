// The fixture of the suite that every back end must pass.
#pragma once

#include <cstdlib>
#include <cstring>
#include <ostream>

#include "support/checks.h"

namespace tensorlift::test {

struct Backend {
  std::string name;  // As `open_device` takes it, with its index.
  std::function<std::shared_ptr<Device>()> open = [spelled = name] { return open_device(spelled); };

  friend std::ostream& operator<<(std::ostream& out, const Backend& backend) {
    return out << backend.name;
  }
};

class Conformance : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    const auto error = error_of([&] { device = GetParam().open(); });
    if (!error) return;
    ASSERT_TRUE(is_error(error, ErrorKind::unavailable));
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no test changes the environment.
    const char* required = std::getenv("TENSORLIFT_TEST_REQUIRE");
    const std::string type = GetParam().name.substr(0, GetParam().name.find(':'));
    ASSERT_FALSE(required != nullptr && mentions(required, {type})) << error->what();
    GTEST_SKIP() << error->what();
  }

  std::unique_ptr<Staging> staged(const std::string& bytes) const {
    auto staging = device->staging(bytes.size());
    std::memcpy(staging->bytes().data(), bytes.data(), bytes.size());
    return staging;
  }

  static std::string front_of(Staging& staging, std::size_t size_bytes) {
    return {reinterpret_cast<const char*>(staging.bytes().data()), size_bytes};
  }

  void transfer(Staging& staging, Direction direction, const std::vector<Copy>& copies) const {
    device->submit(staging, direction, copies);
    device->wait(staging);
  }

  Buffer uploaded(const std::string& bytes) const {
    Buffer buffer = device->allocate(bytes.size());
    transfer(*staged(bytes), Direction::to_device, {{&buffer, 0, 0, bytes.size()}});
    return buffer;
  }

  std::shared_ptr<Device> device;
};

}  // namespace tensorlift::test
