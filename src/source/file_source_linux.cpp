#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <vector>

#include "base/fail.h"
#include "source/descriptor_linux.h"
#include "source/mapping_linux.h"
#include "source/page_cache_linux.h"
#include "tensorlift/source.h"

namespace tensorlift {
namespace {

using Status = struct stat;

// Below this, a direct read gains less than the probe and the kernel's read-ahead give.
constexpr std::uint64_t kMinDirectBytes = std::uint64_t{64} << 10;

ssize_t read_some(const Descriptor& file, std::uint64_t offset, std::span<std::byte> out) {
  return retry_interrupted(
      [&] { return pread(file.number(), out.data(), out.size(), static_cast<off_t>(offset)); });
}

Status status_of(const Descriptor& file) {
  Status status{};
  if (fstat(file.number(), &status) != 0) fail_system(errno, "cannot examine the file");
  return status;
}

class FileSource final : public Source {
 public:
  FileSource(Descriptor file, std::uint64_t start, std::string name)
      : Source(std::move(name)),
        file_(std::move(file)),
        opened_(status_of(file_)),
        start_(std::min(start, file_bytes())),
        direct_refused_(start_ % kDirectAlignment != 0) {}

  std::uint64_t size() const override { return file_bytes() - start_; }

  void read_at(std::uint64_t offset, std::span<std::byte> out) const override {
    ssize_t count = 1;
    std::size_t done = 0;
    while (done < out.size() &&
           (count = read_some(file_, start_ + offset + done, out.subspan(done))) > 0) {
      done += static_cast<std::size_t>(count);
    }
    const int code = errno;
    // Asked afterwards: a writer may have got in during the read.
    if (const auto copy = preserved_copy()) {
      std::copy_n(copy->data + start_ + offset, out.size(), out.begin());
    } else if (count < 0) {
      fail_system(code, fmt::format("cannot read byte {}", offset + done));
    } else if (count == 0) {
      corrupt("the file was truncated while open: byte {} is gone", offset + done);
    }
  }

  bool is_cold(std::uint64_t offset, std::uint64_t size_bytes) const override {
    if (size_bytes < kMinDirectBytes || direct_refused_) return false;
    std::call_once(probe_made_, [this] {
      probe_ = std::make_unique<PageCacheProbe>(file_.number(), file_bytes());
    });
    return probe_->is_cold(start_ + offset, size_bytes);
  }

  bool read_direct(std::uint64_t offset, std::span<std::byte> out) const override {
    std::call_once(direct_opened_, [this] { direct_ = file_.reopen(O_RDONLY | O_DIRECT); });
    const std::uint64_t wanted = std::min<std::uint64_t>(out.size(), size() - offset);
    for (std::size_t done = 0; done < wanted;) {
      // File systems refuse at open or at read, with several codes, and a short read may leave the
      // rest misaligned. The buffered read that follows reports any real fault.
      const ssize_t count = read_some(direct_, start_ + offset + done, out.subspan(done));
      if (count <= 0) {
        direct_refused_ = true;
        return false;
      }
      done += static_cast<std::size_t>(count);
    }
    return !preserved_copy();
  }

  void check_unchanged() const override {
    if (has_changed() && !preserved_copy()) {
      corrupt("the file changed while open; wait for its writer to finish, then open it again");
    }
  }

  std::shared_ptr<std::byte> map() const override {
    const std::shared_ptr<Mapping> whole = map_private(file_, file_bytes());
    check_unchanged();
    if (!whole || preserved_copy()) return nullptr;
    return {whole, whole->data + start_};
  }

  std::shared_ptr<void> preserve() const override {
    const std::lock_guard lock(preserved_mutex_);
    std::shared_ptr<Mapping> mapping = preserved_.lock();
    if (!mapping) {
      mapping = map_private(file_, file_bytes());
      if (has_changed()) return nullptr;
      preserved_ = mapping;
    }
    if (mapping && !mapping->is_leased && eaccess(file_.path().c_str(), W_OK) == 0) return nullptr;
    return mapping;
  }

 private:
  bool has_changed() const {
    const Status now = status_of(file_);
    return now.st_size != opened_.st_size || now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
           now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec;
  }

  // The bytes as they were before a writer got in, if one has.
  std::shared_ptr<Mapping> preserved_copy() const {
    const std::lock_guard lock(preserved_mutex_);
    std::shared_ptr<Mapping> mapping = preserved_.lock();
    return mapping && mapping->has_left_file ? mapping : nullptr;
  }

  std::uint64_t file_bytes() const { return static_cast<std::uint64_t>(opened_.st_size); }

  Descriptor file_;
  Status opened_;
  std::uint64_t start_;
  mutable std::atomic<bool> direct_refused_;
  mutable std::once_flag probe_made_;
  mutable std::unique_ptr<PageCacheProbe> probe_;
  mutable std::once_flag direct_opened_;
  mutable Descriptor direct_;
  mutable std::mutex preserved_mutex_;
  mutable std::weak_ptr<Mapping> preserved_;
};

// Copies a pipe into a nameless file. /var/tmp is on disk where /tmp is often in RAM.
Descriptor spool(const Descriptor& pipe) {
  const char* chosen = secure_getenv("TMPDIR");
  const std::string folder = chosen != nullptr ? chosen : "/var/tmp";
  const std::string action = "cannot copy the pipe to a file in " + printable(folder);
  std::string path = folder + "/tensorlift-XXXXXX";
  Descriptor file(mkostemp(path.data(), O_CLOEXEC));
  if (!file.valid()) fail_system(errno, action);
  unlink(path.c_str());

  std::vector<std::byte> buffer(std::size_t{64} << 10);
  for (std::uint64_t offset = 0;;) {
    const ssize_t count =
        retry_interrupted([&] { return read(pipe.number(), buffer.data(), buffer.size()); });
    if (count < 0) fail_system(errno, "cannot read the pipe");
    if (count == 0) return file;
    write_all(file, offset, std::span(buffer).first(static_cast<std::size_t>(count)), action);
    offset += static_cast<std::uint64_t>(count);
  }
}

std::shared_ptr<Source> adopt(Descriptor file, std::uint64_t start, std::string name) {
  if (!file.valid()) fail_system(errno, "cannot open the file");
  const mode_t mode = status_of(file).st_mode;
  if (S_ISDIR(mode)) fail_system(EISDIR, "cannot open the file");
  if (S_ISFIFO(mode) || S_ISSOCK(mode)) {
    file = spool(file);
  } else if (!S_ISREG(mode)) {
    fail(ErrorKind::unsupported, "this is a device node, not a file or a pipe");
  }
  return std::make_shared<FileSource>(std::move(file), start, std::move(name));
}

}  // namespace

std::shared_ptr<Source> open_file(const std::filesystem::path& path) {
  return naming_file(path.native(), [&] {
    std::string name = path.native();
    Descriptor file(retry_interrupted([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC); }));
    return adopt(std::move(file), 0, std::move(name));
  });
}

std::shared_ptr<Source> open_descriptor(int descriptor, std::uint64_t start, std::string name) {
  const std::string label = name;
  return naming_file(label, [&] {
    return adopt(Descriptor(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)), start, std::move(name));
  });
}

}  // namespace tensorlift
