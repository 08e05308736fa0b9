// What the `.metadata` pickles of torch.distributed.checkpoint say.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "derived/assembled.h"
#include "tensorlift/dtype.h"

namespace tensorlift::dcp {

// A key of a dict, or an index in a list.
using Step = std::variant<std::string, std::uint64_t>;

struct Place {
  std::string file;
  std::uint64_t offset = 0;
  std::uint64_t size_bytes = 0;
};

struct Chunk {
  Dimensions offsets;
  Dimensions sizes;
};

struct Value {
  std::string name;
  std::vector<Step> path{};      // In the nested state dict. Empty if it was not flattened.
  std::optional<DType> dtype{};  // Empty for a value that is no tensor.
  Dimensions shape{};
  std::vector<Chunk> chunks{};
  std::map<Dimensions, Place> places{};  // By a chunk's offsets.
};

class Metadata {
 public:
  // Adds one pickle. Where each rank wrote its own, those of a replicated chunk count once.
  void add(const Source& file);

  std::deque<Value> values;

 private:
  std::unordered_map<std::string, Value*> by_name_;
};

}  // namespace tensorlift::dcp
