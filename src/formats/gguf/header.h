// What comes before the data in one GGUF file.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tensorlift/source.h"

namespace tensorlift::gguf {

struct Note {
  std::string text;
  bool is_json = false;  // All but a string are. Its strings keep their bytes, UTF-8 or not.
};

struct Listed {
  std::string name;
  std::vector<std::int64_t> shape;  // In torch's order.
  std::uint32_t type = 0;
  std::uint64_t offset = 0;  // In the file.
};

struct Header {
  bool big_endian = false;
  std::map<std::string, Note> notes;
  std::vector<Listed> tensors;

  // Empty if the key is absent. Throws `corrupt` if its value is no count.
  std::optional<std::uint64_t> count(const std::string& key) const;
};

Header read_header(const Source& source);

}  // namespace tensorlift::gguf
