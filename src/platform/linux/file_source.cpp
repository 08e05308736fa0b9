#include <sys/stat.h>

#include <cerrno>
#include <mutex>

#include "base/fail.h"
#include "platform/linux/descriptor.h"
#include "platform/linux/mapping.h"
#include "platform/linux/page_cache.h"
#include "source/file_source.h"
#include "source/spool.h"

namespace tensorlift {
namespace {

using Status = struct stat;

ssize_t read_once(const Descriptor& file, std::uint64_t offset, std::span<std::byte> out) {
  return retry_interrupted(
      [&] { return pread(file.number(), out.data(), out.size(), static_cast<off_t>(offset)); });
}

Status status_of(const Descriptor& file) {
  Status status{};
  if (fstat(file.number(), &status) != 0) fail_system(errno, "cannot examine the file");
  return status;
}

FileStamp stamp_of(const Descriptor& file) {
  const Status status = status_of(file);
  return {static_cast<std::uint64_t>(status.st_size),
          (static_cast<std::uint64_t>(status.st_mtim.tv_sec) * 1'000'000'000) +
              static_cast<std::uint64_t>(status.st_mtim.tv_nsec)};
}

class LinuxFile final : public FileSource {
 public:
  LinuxFile(Descriptor file, std::uint64_t start, std::string name)
      : FileSource(stamp_of(file), start, std::move(name)), file_(std::move(file)) {}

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
  FileStamp stamp() const override { return stamp_of(file_); }

  std::size_t read_some(std::uint64_t file_offset, std::span<std::byte> out) const override {
    const ssize_t count = read_once(file_, file_offset, out);
    const int code = errno;
    if (count < 0) fail_system(code, fmt::format("cannot read byte {}", file_offset));
    return static_cast<std::size_t>(count);
  }

  std::size_t read_some_direct(std::uint64_t file_offset, std::span<std::byte> out) const override {
    std::call_once(direct_opened_, [this] { direct_ = file_.reopen(O_RDONLY | O_DIRECT); });
    const ssize_t count = read_once(direct_, file_offset, out);
    return count < 0 ? 0 : static_cast<std::size_t>(count);
  }

  bool prefers_direct(std::uint64_t file_offset, std::uint64_t size_bytes) const override {
    std::call_once(probe_made_, [this] {
      probe_ = std::make_unique<PageCacheProbe>(file_.number(), file_bytes());
    });
    return probe_->is_cold(file_offset, size_bytes);
  }

  std::shared_ptr<std::byte> map_whole() const override {
    const std::shared_ptr<Mapping> mapping = map_private(file_, file_bytes());
    if (!mapping) return nullptr;
    return {mapping, mapping->data};
  }

  std::shared_ptr<const std::byte> preserved_copy() const override {
    const std::lock_guard lock(preserved_mutex_);
    const std::shared_ptr<Mapping> mapping = preserved_.lock();
    if (!mapping || !mapping->has_left_file) return nullptr;
    return {mapping, mapping->data};
  }

  Descriptor file_;
  mutable std::once_flag probe_made_;
  mutable std::unique_ptr<PageCacheProbe> probe_;
  mutable std::once_flag direct_opened_;
  mutable Descriptor direct_;
  mutable std::mutex preserved_mutex_;
  mutable std::weak_ptr<Mapping> preserved_;
};

std::size_t read_pipe(const Descriptor& pipe, std::span<std::byte> out) {
  const ssize_t count =
      retry_interrupted([&] { return read(pipe.number(), out.data(), out.size()); });
  if (count < 0) fail_system(errno, "cannot read the pipe");
  return static_cast<std::size_t>(count);
}

std::shared_ptr<Source> adopt(Descriptor file, std::uint64_t start, std::string name) {
  if (!file.valid()) fail_system(errno, "cannot open the file");
  const mode_t mode = status_of(file).st_mode;
  if (S_ISDIR(mode)) fail_system(EISDIR, "cannot open the file");
  if (S_ISFIFO(mode) || S_ISSOCK(mode)) {
    return spool([&](std::span<std::byte> out) { return read_pipe(file, out); }, std::move(name),
                 start);
  }
  if (!S_ISREG(mode)) fail(ErrorKind::unsupported, "this is a device node, not a file or a pipe");
  return std::make_shared<LinuxFile>(std::move(file), start, std::move(name));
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
