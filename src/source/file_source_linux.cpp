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

template <class Call>
auto retry_interrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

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
    while (!out.empty()) {
      const ssize_t count = read_some(file_, start_ + offset, out);
      if (count < 0) fail_system(errno, fmt::format("cannot read byte {}", offset));
      if (count == 0) corrupt("the file was truncated while open: byte {} is gone", offset);
      offset += static_cast<std::uint64_t>(count);
      out = out.subspan(static_cast<std::size_t>(count));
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
    return true;
  }

  void check_unchanged() const override {
    const Status now = status_of(file_);
    if (now.st_size != opened_.st_size || now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
        now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec) {
      corrupt("the file changed while open; wait for its writer to finish, then open it again");
    }
  }

  std::shared_ptr<std::byte> map() const override {
    const std::shared_ptr<std::byte> whole = map_private(file_, file_bytes());
    check_unchanged();
    if (!whole) return nullptr;
    return {whole, whole.get() + start_};
  }

 private:
  std::uint64_t file_bytes() const { return static_cast<std::uint64_t>(opened_.st_size); }

  Descriptor file_;
  Status opened_;
  std::uint64_t start_;
  mutable std::atomic<bool> direct_refused_;
  mutable std::once_flag probe_made_;
  mutable std::unique_ptr<PageCacheProbe> probe_;
  mutable std::once_flag direct_opened_;
  mutable Descriptor direct_;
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
  while (true) {
    const ssize_t count =
        retry_interrupted([&] { return read(pipe.number(), buffer.data(), buffer.size()); });
    if (count < 0) fail_system(errno, "cannot read the pipe");
    if (count == 0) return file;
    for (auto rest = std::span(buffer).first(static_cast<std::size_t>(count)); !rest.empty();) {
      const ssize_t written =
          retry_interrupted([&] { return write(file.number(), rest.data(), rest.size()); });
      if (written < 0) fail_system(errno, action);
      rest = rest.subspan(static_cast<std::size_t>(written));
    }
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
