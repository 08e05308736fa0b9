#include "survey/survey.h"

#include <algorithm>
#include <map>

#include "api/load.h"
#include "base/dtype_traits.h"
#include "formats/inner.h"
#include "manifest/index.h"
#include "source/spool.h"
#include "transfer/cast.h"

namespace tensorlift {
namespace {

constexpr std::uint64_t kStepElements = std::uint64_t{1} << 15;
constexpr std::uint64_t kMostRepeatedElements = std::uint64_t{1} << 32;

// Reads one tensor after another, each in row-major order.
class Elements {
 public:
  Elements(const Manifest& manifest, bool verify) : manifest_(manifest), verify_(verify) {}

  void open(const Entry& entry) {
    entry_ = &entry;
    done_bytes_ = 0;
    naming([&] {
      if (dense().count - std::min(dense().count, dense().reach) > kMostRepeatedElements) {
        fail(ErrorKind::limit, "it is over the limit of {} repeated elements",
             kMostRepeatedElements);
      }
      const auto shape = manifest_.shape(dense());
      const Dimensions sizes(shape.begin(), shape.end());
      StoredBox stored = box_of(manifest_, dense(), verify_, record());
      source_ = assemble(manifest_.name, sizes, element_bytes(dense().dtype),
                         {{Dimensions(sizes.size()), sizes, nullptr, [stored] { return stored; }}});
    });
  }

  // Empty at the end.
  std::span<const std::byte> next() {
    const DType dtype = dense().dtype;
    bytes_.resize(std::min(source_->size() - done_bytes_, kStepElements * element_bytes(dtype)));
    naming(
        [&] { source_->read_at(std::exchange(done_bytes_, done_bytes_ + bytes_.size()), bytes_); });
    if (manifest_.storage_of(dense().reference).big_endian) swap_bytes(bytes_, dtype);
    return bytes_;
  }

  // Of the latest piece.
  std::span<const double> numbers() {
    const DType dtype = dense().dtype;
    numbers_.resize(bytes_.size() / element_bytes(dtype) * numbers_per_element(dtype));
    to_numbers(bytes_, dtype, numbers_);
    return numbers_;
  }

  void finish() const {
    for (const auto& file : manifest_.sources)
      naming_file(file->name(), [&] { file->check_unchanged(); });
  }

 private:
  const Dense& dense() const { return manifest_.tensors[entry_->dense]; }

  template <class Work>
  void naming(const Work& work) const {
    try {
      work();
    } catch (const Error& error) {
      throw error.about("tensor " + quote(entry_->name)).in_file(manifest_.name);
    }
  }

  // The first tensor of a storage has all of it checked. A deflated one goes to a temporary file.
  std::shared_ptr<CheckedRecord> record() {
    const std::uint32_t storage = manifest_.references[dense().reference].storage;
    Extent extent = manifest_.storages[storage].extent;
    std::shared_ptr<CheckedRecord>& record = records_[storage];
    if (record && (!extent.deflated || inflated_storage_ == storage)) return record;
    if (extent.deflated) {
      Inflater inflater(extent);
      std::uint64_t left = extent.size_bytes;
      const auto read_some = [&](std::span<std::byte> out) {
        out = out.first(std::min<std::uint64_t>(out.size(), left));
        inflater.read(out);
        left -= out.size();
        return out.size();
      };
      inflated_ = spool(read_some, manifest_.name);
      inflated_storage_ = storage;
      extent = {inflated_.get(), 0, extent.size_bytes, extent.size_bytes, extent.crc};
    }
    record = std::make_shared<CheckedRecord>(extent, verify_);
    record->want(dense().reach * element_bytes(dense().dtype));
    return record;
  }

  const Manifest& manifest_;
  bool verify_;
  std::map<std::uint32_t, std::shared_ptr<CheckedRecord>> records_;
  std::shared_ptr<Source> inflated_;
  std::uint32_t inflated_storage_ = kNone;
  const Entry* entry_ = nullptr;
  std::shared_ptr<Source> source_;
  std::uint64_t done_bytes_ = 0;
  std::vector<std::byte> bytes_;
  std::vector<double> numbers_;
};

class Tally {
 public:
  Tally(const Manifest& manifest, const ProgressFn& report) : report_(report) {
    for (const Entry& entry : manifest.index().entries) {
      if (entry.dense == kNone) continue;
      const Dense& dense = manifest.tensors[entry.dense];
      total_bytes_ += dense.count * element_bytes(dense.dtype);
    }
  }

  void add(std::uint64_t size_bytes) {
    constexpr std::uint64_t kReportedBytes = std::uint64_t{32} << 20;
    const std::uint64_t before = std::exchange(done_bytes_, done_bytes_ + size_bytes);
    if (report_ && (before == 0 || before / kReportedBytes != done_bytes_ / kReportedBytes)) {
      report_(done_bytes_, total_bytes_);
    }
  }

 private:
  const ProgressFn& report_;
  std::uint64_t done_bytes_ = 0;
  std::uint64_t total_bytes_ = 0;
};

bool holds_its_values(const Manifest& manifest, const Entry& entry) {
  return entry.dense != kNone && manifest.tensors[entry.dense].is_plain();
}

// Quantized or lazy tensors of one kind differ if their stored elements do, but not only then.
bool is_stored_alike(const TensorInfo& a, const TensorInfo& b) {
  return a.storage && b.storage && a.dtype == b.dtype && a.is_lazy == b.is_lazy &&
         packed_bytes(a.dtype, 8) == 8 * element_bytes(a.dtype);
}

// Returns whether any values differ.
bool compare_values(Elements& a, Elements& b, TensorDifference& found, Tally& tally) {
  const DType dtype = found.first.dtype;
  const bool is_alike = dtype == found.second.dtype;
  const std::size_t parts = numbers_per_element(dtype);
  found.is_compared = true;
  double largest = 0;
  for (auto ours = a.next(); !ours.empty(); ours = a.next()) {
    const auto theirs = b.next();
    tally.add(ours.size());
    if (is_alike && std::memcmp(ours.data(), theirs.data(), ours.size()) == 0) continue;
    if (parts == 0) return true;
    const bool is_wide = is_alike && (dtype == DType::int64 || dtype == DType::uint64);
    largest = std::max(largest, is_wide ? largest_difference(ours, theirs, dtype)
                                        : largest_difference(a.numbers(), b.numbers(), parts == 2));
  }
  if (parts != 0) found.largest = largest;
  return largest != 0;
}

bool can_compare(const TensorInfo& a, const TensorInfo& b) {
  const std::size_t parts = numbers_per_element(a.dtype);
  return a.shape == b.shape &&
         (a.dtype == b.dtype || (parts != 0 && parts == numbers_per_element(b.dtype)));
}

std::vector<std::string> names_missing_from(const Index& other, const Index& index) {
  std::vector<std::string> names;
  for (const Entry& entry : index.entries) {
    if (entry.is_tensor && !other.tensors.contains(entry.name)) names.push_back(entry.name);
  }
  return names;
}

}  // namespace

Differences find_differences(const Manifest& first, const Manifest& second,
                             const TransferOptions& options) {
  Differences found;
  found.only_in_first = names_missing_from(second.index(), first.index());
  found.only_in_second = names_missing_from(first.index(), second.index());
  Elements a(first, options.verify);
  Elements b(second, options.verify);
  Tally tally(first, options.progress);
  for (const Entry& entry : first.index().entries) {
    if (!entry.is_tensor || !second.index().tensors.contains(entry.name)) continue;
    const Entry& other = second.index().tensor(entry.name);
    if (entry.dense == kNone || other.dense == kNone) {  // Any parts follow, under their own names.
      found.uncompared.push_back(entry.name);
      continue;
    }
    TensorDifference tensor{describe_tensor(first, entry), describe_tensor(second, other)};
    bool differs = tensor.first.dtype != tensor.second.dtype ||
                   tensor.first.shape != tensor.second.shape ||
                   tensor.first.storage.has_value() != tensor.second.storage.has_value();
    const bool has_values = holds_its_values(first, entry) && holds_its_values(second, other);
    if ((has_values || is_stored_alike(tensor.first, tensor.second)) &&
        can_compare(tensor.first, tensor.second)) {
      a.open(entry);
      b.open(other);
      differs |= compare_values(a, b, tensor, tally);
    }
    if (differs) {
      found.tensors.push_back(std::move(tensor));
    } else if (has_values) {
      ++found.equal;
    } else {
      found.uncompared.push_back(entry.name);
    }
  }
  a.finish();
  b.finish();
  return found;
}

std::vector<std::pair<std::string, NotFinite>> find_not_finite(const Manifest& manifest,
                                                               const TransferOptions& options) {
  std::vector<std::pair<std::string, NotFinite>> found;
  std::map<std::uint32_t, NotFinite> counted;  // By tensor, which may have many names.
  Elements elements(manifest, options.verify);
  Tally tally(manifest, options.progress);
  for (const Entry& entry : manifest.index().entries) {
    if (entry.dense == kNone || manifest.tensors[entry.dense].reference == kNone) continue;
    const DType dtype = manifest.tensors[entry.dense].dtype;
    if (!is_cast_source(dtype) && numbers_per_element(dtype) != 2) continue;
    const auto [counts, is_new] = counted.try_emplace(entry.dense);
    if (is_new) elements.open(entry);
    for (std::size_t size = 0; is_new && (size = elements.next().size()) != 0; tally.add(size)) {
      count_not_finite(elements.numbers(), counts->second);
    }
    if (counts->second.nans + counts->second.infinities != 0)
      found.emplace_back(entry.name, counts->second);
  }
  elements.finish();
  return found;
}

}  // namespace tensorlift
