#include <atomic>
#include <cerrno>
#include <map>
#include <mutex>
#include <tuple>

#include "base/fail.h"
#include "platform/memory.h"
#include "platform/posix/descriptor.h"
#include "platform/posix/mapping.h"
#include "platform/posix/system.h"
#include "source/file_source.h"
#include "source/spool.h"

namespace tensorlift {
namespace {

ssize_t read_once(const Descriptor& file, std::uint64_t offset, std::span<std::byte> out) {
  const std::size_t size = std::min(out.size(), kMostBytesPerCall);
  return retry_interrupted(
      [&] { return pread(file.number(), out.data(), size, static_cast<off_t>(offset)); });
}

std::size_t read_or_throw(const Descriptor& file, std::uint64_t offset, std::span<std::byte> out) {
  const ssize_t count = read_once(file, offset, out);
  const int code = errno;
  if (count < 0) fail_system(code, fmt::format("cannot read byte {}", offset));
  return static_cast<std::size_t>(count);
}

Descriptor open_for_reading(const std::filesystem::path& path, int flags = 0) {
  return Descriptor(
      retry_interrupted([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | flags); }));
}

std::uint64_t nanoseconds(const timespec& time) {
  return (static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000) +
         static_cast<std::uint64_t>(time.tv_nsec);
}

FileStamp stamp_of(const Descriptor& file) {
  const FileStatus status = status_of(file);
  return {static_cast<std::uint64_t>(status.st_size), nanoseconds(time_written(status))};
}

struct MappedFile {
  dev_t device;
  ino_t inode;
  std::size_t size_bytes;
};

// By address, under `mappings_mutex`. Never destroyed: mappings may outlive static objects.
std::multimap<std::byte*, MappedFile>& mapped_files() {
  static auto* const kFiles = new std::multimap<std::byte*, MappedFile>;
  return *kFiles;
}

std::shared_ptr<std::byte> listed(const std::shared_ptr<Mapping>& mapping, const MappedFile& file) {
  std::unique_lock lock(mappings_mutex());
  const auto entry = mapped_files().emplace(mapping->data, file);
  lock.unlock();
  return {mapping->data, [mapping, entry](std::byte* /*data*/) {
            const std::lock_guard held(mappings_mutex());
            mapped_files().erase(entry);
          }};
}

// Points at `offset` in a mapping of the whole file, which costs no more than one of a part.
std::shared_ptr<std::byte> map_or_copy(const Descriptor& file, std::size_t size_bytes,
                                       std::uint64_t offset, bool is_writable) {
  // Without a lease, a file this small is better read than left open to a rewrite.
  constexpr std::size_t kMostCopiedBytes = std::size_t{256} << 10;
  const std::shared_ptr<Mapping> mapping = map_private(file, size_bytes, is_writable);
  if (!mapping) return nullptr;
  if (!mapping->is_safe() && size_bytes <= kMostCopiedBytes) {
    const auto copy = std::make_shared<Pages>(size_bytes);
    if (read_or_throw(file, 0, copy->bytes()) != size_bytes) return nullptr;
    return {copy, copy->bytes().data() + offset};
  }
  const FileStatus status = status_of(file);
  return {listed(mapping, {status.st_dev, status.st_ino, size_bytes}), mapping->data + offset};
}

class PosixFile final : public FileSource {
 public:
  PosixFile(Descriptor file, std::uint64_t start, std::string name)
      : FileSource(stamp_of(file), start, std::move(name)), file_(std::move(file)) {}

  std::shared_ptr<void> preserve() const override {
    std::shared_ptr<Preserved> held = preserved();
    if (held && held->mapping->is_safe()) return held;
    const auto fresh =
        std::make_shared<Preserved>(Preserved{map_private(file_, file_bytes(), false)});
    if (!fresh->mapping || has_changed_size()) return nullptr;
    if (!fresh->mapping->is_safe() && may_be_writable(file_)) return nullptr;
    fresh->is_as_opened = !has_changed();
    // Reads see only the latest, which the guards of any other thread must therefore keep alive.
    std::shared_ptr<Preserved> earlier;
    const std::lock_guard lock(mappings_mutex());
    earlier = preserved_.lock();
    if (earlier && (earlier->mapping->is_safe() || !fresh->mapping->is_safe())) return earlier;
    if (earlier) earlier->successor = fresh;
    preserved_ = fresh;
    was_preserved_ = true;
    return fresh;
  }

 private:
  struct Preserved {
    std::shared_ptr<Mapping> mapping;
    bool is_as_opened = false;
    std::shared_ptr<Preserved> successor{};
  };

  FileStamp stamp() const override { return stamp_of(file_); }

  std::size_t read_some(std::uint64_t file_offset, std::span<std::byte> out) const override {
    return read_or_throw(file_, file_offset, out);
  }

  std::size_t read_some_direct(std::uint64_t file_offset, std::span<std::byte> out) const override {
    const auto reopen = [this] { return reopen_direct(file_); };
    // A second descriptor for each of many shards would leave none for their leases.
    std::call_once(direct_opened_, [&] {
      if (Descriptor direct = reopen(); direct.is_in_first(8)) direct_ = std::move(direct);
    });
    const ssize_t count = direct_.valid() ? read_once(direct_, file_offset, out)
                                          : read_once(reopen(), file_offset, out);
    return count < 0 ? 0 : static_cast<std::size_t>(count);
  }

  bool prefers_direct(std::uint64_t file_offset, std::uint64_t size_bytes) const override {
    std::call_once(probe_made_, [this] { probe_ = probe_cache(file_, file_bytes()); });
    return probe_ && probe_->is_cold(file_offset, size_bytes);
  }

  std::shared_ptr<std::byte> map_range(std::uint64_t file_offset, std::uint64_t /*size_bytes*/,
                                       bool is_writable) const override {
    return map_or_copy(file_, file_bytes(), file_offset, is_writable);
  }

  std::shared_ptr<const std::byte> preserved_copy() const override {
    const std::shared_ptr<Preserved> held = preserved();
    if (!held || !held->mapping->has_left_file) return nullptr;
    return {held, held->mapping->data};
  }

  bool is_preserved_since_open() const override {
    const std::shared_ptr<Preserved> held = preserved();
    return held && held->is_as_opened && held->mapping->is_safe();
  }

  std::shared_ptr<Preserved> preserved() const {
    if (!was_preserved_) return nullptr;
    const std::lock_guard lock(mappings_mutex());
    return preserved_.lock();
  }

  Descriptor file_;
  mutable std::once_flag probe_made_;
  mutable std::unique_ptr<CacheProbe> probe_;
  mutable std::once_flag direct_opened_;
  mutable Descriptor direct_;
  mutable std::atomic<bool> was_preserved_ = false;  // Spares other files' reads the lock.
  mutable std::weak_ptr<Preserved> preserved_;
};

// A file that is open only while it is being read.
class ReopenedFile final : public FileSource {
 public:
  ReopenedFile(const Descriptor& file, const std::filesystem::path& path)
      : FileSource(stamp_of(file), 0, path.native()),
        path_(std::filesystem::absolute(path)),
        identity_(identity_of(file)) {}

 private:
  using Identity = std::tuple<dev_t, ino_t, std::uint64_t>;

  // A new file often gets the number of one just deleted, and can be given its date. Nothing can
  // set the time at which its status last changed.
  static Identity identity_of(const Descriptor& file) {
    const FileStatus status = status_of(file);
    return {status.st_dev, status.st_ino, nanoseconds(time_changed(status))};
  }

  Descriptor reopen() const {
    Descriptor file = open_for_reading(path_, O_NONBLOCK);  // A pipe may have taken its place.
    if (!file.valid()) fail_system(errno, "cannot open the file again");
    if (identity_of(file) != identity_) {
      corrupt("the file was changed or replaced while its checkpoint was open; open that again");
    }
    return file;
  }

  FileStamp stamp() const override { return stamp_of(reopen()); }

  std::size_t read_some(std::uint64_t file_offset, std::span<std::byte> out) const override {
    return read_or_throw(reopen(), file_offset, out);
  }

  std::size_t read_some_direct(std::uint64_t /*file_offset*/,
                               std::span<std::byte> /*out*/) const override {
    return 0;
  }

  bool prefers_direct(std::uint64_t /*file_offset*/, std::uint64_t /*size_bytes*/) const override {
    return false;
  }

  std::shared_ptr<std::byte> map_range(std::uint64_t file_offset, std::uint64_t /*size_bytes*/,
                                       bool is_writable) const override {
    return map_or_copy(reopen(), file_bytes(), file_offset, is_writable);
  }

  std::filesystem::path path_;
  Identity identity_;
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
  return std::make_shared<PosixFile>(std::move(file), start, std::move(name));
}

}  // namespace

std::shared_ptr<Source> open_file(const std::filesystem::path& path) {
  return naming_file(path.native(), [&] {
    std::string name = path.native();
    return adopt(open_for_reading(path), 0, std::move(name));
  });
}

std::shared_ptr<Source> open_shard(const std::filesystem::path& path) {
  return naming_file(path.native(), [&]() -> std::shared_ptr<Source> {
    std::string name = path.native();
    Descriptor file = open_for_reading(path);
    if (file.valid() && !file.is_in_first(2) && S_ISREG(status_of(file).st_mode)) {
      return std::make_shared<ReopenedFile>(file, path);
    }
    return adopt(std::move(file), 0, std::move(name));
  });
}

std::vector<std::span<std::byte>> own_mappings_of(const std::filesystem::path& path) {
  std::vector<std::span<std::byte>> found;
  FileStatus status{};
  if (stat(path.c_str(), &status) != 0) return found;
  const std::lock_guard lock(mappings_mutex());
  for (const auto& [data, file] : mapped_files()) {
    if (file.device == status.st_dev && file.inode == status.st_ino) {
      found.emplace_back(data, file.size_bytes);
    }
  }
  return found;
}

std::shared_ptr<Source> open_descriptor(int descriptor, std::uint64_t start, std::string name) {
  const std::string label = name;
  return naming_file(label, [&] {
    return adopt(Descriptor(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)), start, std::move(name));
  });
}

}  // namespace tensorlift
