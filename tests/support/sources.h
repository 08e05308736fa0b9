// Places for the tests to load from.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "support/fixtures.h"
#include "tensorlift/checkpoint.h"

namespace tensorlift::test {

inline constexpr const char* kFileName = "model.pt";

// A source in memory that counts its reads, and fails the test if asked for bytes that it lacks.
class SpySource : public Source {
 public:
  explicit SpySource(SparseBytes runs) : Source(kFileName), runs_(std::move(runs)) {}

  explicit SpySource(const std::string& bytes) : SpySource(SparseBytes{{0, bytes}}) {}

  std::uint64_t size() const override;
  void read_at(std::uint64_t offset, std::span<std::byte> out) const override;

  bool is_sequential() const override { return sequential; }

  // Counts reads afresh, and fails that one with EIO and the message "the disk broke".
  void fail_read(std::uint64_t failing);

  // Takes the read's number, from one, and its offset. It may throw, and may run on any thread.
  std::function<void(std::uint64_t, std::uint64_t)> before_read;
  bool sequential = false;
  mutable std::atomic<std::uint64_t> reads = 0;
  mutable std::atomic<std::uint64_t> read_bytes = 0;

 private:
  SparseBytes runs_;
};

// An open checkpoint whose source has forgotten the reads that opening took.
struct Spied {
  explicit Spied(const Arrays& arrays, Layout layout = Layout::zip);

  std::shared_ptr<SpySource> source;
  Checkpoint checkpoint;
};

Checkpoint open_bytes(const std::string& bytes, const OpenOptions& options = {});

Checkpoint open_arrays(const Arrays& arrays, Layout layout = Layout::zip);

class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::filesystem::path& path() const { return path_; }

  // Returns the file's path.
  std::string write(const std::string& name, const std::string& bytes) const;
  std::string write_sparse(const std::string& name, const SparseBytes& runs) const;

 private:
  std::filesystem::path path_;
};

}  // namespace tensorlift::test
