// Sources whose bytes are worked out from those of others, which must outlive them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <unordered_set>
#include <vector>

#include "tensorlift/source.h"

namespace tensorlift {

class DerivedSource : public Source {
 public:
  DerivedSource(std::string name, std::vector<const Source*> bases)
      : Source(std::move(name)), bases_(std::move(bases)) {}

  explicit DerivedSource(const Source& base) : DerivedSource(base.name(), {&base}) {}

  bool is_sequential() const override {
    return std::ranges::any_of(bases_, &Source::is_sequential);
  }

  bool is_remote() const override { return std::ranges::any_of(bases_, &Source::is_remote); }

  void check_unchanged() const override {
    for (const Source* base : bases_) base->check_unchanged();
  }

  // Whether it checks the checksums of what it reads from, once all of that has been read.
  virtual bool is_checked() const { return false; }

  // Adds the sources that `source` comes down to.
  static void add_files(const Source& source, std::unordered_set<const Source*>& files) {
    std::vector<const Source*> left{&source};
    while (!left.empty()) {
      const Source* next = left.back();
      left.pop_back();
      if (const auto* derived = dynamic_cast<const DerivedSource*>(next)) {
        left.insert(left.end(), derived->bases_.begin(), derived->bases_.end());
      } else {
        files.insert(next);
      }
    }
  }

 private:
  std::vector<const Source*> bases_;
};

// A range of `base`, which must lie inside it.
class RangeSource final : public DerivedSource {
 public:
  RangeSource(const Source& base, std::uint64_t offset, std::uint64_t size_bytes)
      : DerivedSource(base), base_(base), offset_(offset), size_bytes_(size_bytes) {}

  std::uint64_t size() const override { return size_bytes_; }

  void read_at(std::uint64_t offset, std::span<std::byte> out) const override {
    base_.read_at(offset_ + offset, out);
  }

 private:
  const Source& base_;
  std::uint64_t offset_;
  std::uint64_t size_bytes_;
};

}  // namespace tensorlift
