// Small checkpoints in each format, built in memory.
#pragma once

#include <array>
#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

#include "support/zip_writer.h"
#include "tensorlift/dtype.h"

namespace tensorlift::test {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;

// A tensor of one dimension that has a storage to itself.
struct Array {
  std::string name;
  std::string data;
  DType dtype = DType::float32;
  std::string device = "cpu";
};

using Arrays = std::vector<Array>;

// The same bytes for the same seed. No stretch of them repeats, so a misplaced piece shows.
std::string noise(std::size_t size_bytes, std::uint64_t seed = 0);

// Named "layer0.weight", "layer1.weight" and so on.
Arrays arrays_of(const std::vector<std::size_t>& sizes_bytes);

template <class T>
std::string packed(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

enum class Layout : std::uint8_t { zip, zip64, unaligned, deflated, legacy, safetensors };

inline constexpr std::array kLayouts = {Layout::zip,      Layout::zip64,  Layout::unaligned,
                                        Layout::deflated, Layout::legacy, Layout::safetensors};

std::ostream& operator<<(std::ostream& out, Layout layout);

// A dict of the arrays.
std::string write_checkpoint(const Arrays& arrays, Layout layout = Layout::zip);

// The records of a torch archive that holds the pickled `value`. Storage keys count from "0".
std::vector<Member> torch_members(const std::string& value,
                                  const std::vector<std::string>& storages);

std::vector<Member> torch_members(const Arrays& arrays);

// Storage keys count from "0".
std::string write_legacy(const std::string& value, const Arrays& storages);

// A dict of the arrays, in the format of torch 0.1.
std::string write_tar(const Arrays& arrays);

std::string write_safetensors(const std::string& header, const std::string& data);

}  // namespace tensorlift::test
