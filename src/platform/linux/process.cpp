#include "platform/process.h"

#include <fstream>
#include <string>
#include <string_view>

namespace tensorlift {
namespace {

std::uint64_t status_bytes(std::string_view field) {
  std::ifstream status("/proc/self/status");
  std::uint64_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == field) status >> kib;
  }
  return kib << 10;
}

}  // namespace

std::uint64_t peak_resident_bytes() {
  // Not getrusage: its peak includes the memory of the parent that forked this process.
  return status_bytes("VmHWM:");
}

std::uint64_t anonymous_resident_bytes() {
  return status_bytes("RssAnon:");
}

}  // namespace tensorlift
