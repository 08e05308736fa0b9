// The flat tensors in which ZeRO's ranks keep their shares of the weights.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/fields.h"
#include "formats/inner.h"

namespace tensorlift::zero {

// One rank's file. What is taken from it lasts without it.
class RankFile {
 public:
  // Throws `corrupt` if it is missing.
  RankFile(const ReadContext& context, const std::string& name);

  // The ranks' own tensors keep their place in their records, which are checked when all of the
  // weights in them have been read.
  StoredBox box(const Dense& dense);

  const Source& source;
  Manifest manifest;
  Fields fields{manifest.graph};

 private:
  bool verify_;
  std::map<std::uint32_t, std::shared_ptr<CheckedRecord>> records_;  // By storage.
};

// Contiguous tensors of one dtype, end to end.
class Flat {
 public:
  void append(RankFile& file, NodeId tensor);

  // Adds the boxes for `count` elements from `first` on, as the next of a tensor of one axis.
  void take(std::uint64_t first, std::uint64_t count, std::vector<Box>& boxes) const;

  std::uint64_t size() const { return runs_.empty() ? 0 : runs_.back().end; }

  DType dtype() const { return dtype_; }

 private:
  struct Run {
    std::uint64_t begin;
    std::uint64_t end;
    StoredBox stored;
  };

  std::vector<Run> runs_;
  DType dtype_ = DType::float32;
};

}  // namespace tensorlift::zero
