#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <thread>

#include "base/bytes.h"
#include "base/fail.h"
#include "platform/posix/descriptor.h"
#include "platform/posix/system.h"
#include "sink/output_file.h"
#include "source/file_source.h"

namespace tensorlift {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kNewFileMode = 0666;

void check(bool succeeded, std::string_view action) {
  if (!succeeded) fail_system(errno, action);
}

// `weakly_canonical` alone stops at a link whose target does not exist.
fs::path follow_links(const fs::path& path) {
  constexpr int kMostLinks = 40;  // As in the kernel.
  std::error_code failure;
  fs::path target = fs::absolute(path, failure);
  for (int links = 0; links < kMostLinks && !failure; ++links) {
    target = fs::weakly_canonical(target, failure);
    if (failure) break;
    std::error_code absent;
    if (!fs::is_symlink(target, absent)) return target;
    target = target.parent_path() / fs::read_symlink(target, failure);
  }
  fail_system(failure ? failure.value() : ELOOP, "cannot create the file");
}

class DescriptorFile : public OutputFile {
 public:
  DescriptorFile(Descriptor opened, std::string label)
      : file(std::move(opened)), name(std::move(label)) {}

  void write_at(std::uint64_t offset, std::span<const std::byte> bytes) const override {
    naming_file(name, [&] { write_all(file, offset, bytes, "cannot write the file"); });
  }

  std::shared_ptr<Source> read_back() const override {
    return open_descriptor(file.number(), 0, name);
  }

  void commit() override {}

 protected:
  Descriptor file;
  std::string name;
};

class Replacement final : public DescriptorFile {
 public:
  explicit Replacement(const fs::path& path) : DescriptorFile(Descriptor(), path.native()) {}

  ~Replacement() override {
    if (is_linked_ && !is_kept_) unlink(temporary_.c_str());
  }

  // Apart from the constructor, so that the destructor undoes a partial set-up.
  void create(const fs::path& like) {
    target_ = follow_links(name);
    struct stat old{};
    const bool exists = stat(target_.c_str(), &old) == 0;
    if (exists && S_ISDIR(old.st_mode)) fail_system(EISDIR, "cannot create the file");
    if (exists && !S_ISREG(old.st_mode)) fail(ErrorKind::unsupported, "this is not a regular file");
    check(!exists || faccessat(AT_FDCWD, target_.c_str(), W_OK, AT_EACCESS) == 0,
          "cannot replace the file");

    const fs::path folder = target_.parent_path();
    temporary_ = folder / temporary_name();
    // A nameless file leaves nothing behind if the process is killed. NFS, for one, has none.
    file = create_nameless(folder, kNewFileMode);
    if (!file.valid()) {
      file =
          Descriptor(open(temporary_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, kNewFileMode));
      is_linked_ = file.valid();
    }
    check(file.valid(), "cannot create the file");
    if (exists || stat(like.c_str(), &old) == 0) {
      // Both are refused where the user or the file system has no say in them.
      std::ignore = fchown(file.number(), old.st_uid, old.st_gid);
      fchmod(file.number(), old.st_mode & 0777);
    }
  }

  // The disk works while the rest is written, so that little is left for `flush` to wait for.
  void write_at(std::uint64_t offset, std::span<const std::byte> bytes) const override {
    constexpr std::uint64_t kStepBytes = std::uint64_t{16} << 20;
    DescriptorFile::write_at(offset, bytes);
    const std::uint64_t begin = round_down(offset, kStepBytes);
    const std::uint64_t end = round_down(offset + bytes.size(), kStepBytes);
    if (begin < end) start_flush(file, begin, end - begin);
  }

  void flush() override {
    if (!file.valid()) return;
    naming_file(name, [this] { check(flush_to_disk(file), "cannot write the file"); });
  }

  void set_aside() override {
    flush();
    if (!is_linked_) {
      naming_file(name, [this] { check(give_name(file, temporary_), "cannot name the file"); });
      is_linked_ = true;
    }
    file = Descriptor();
  }

  std::string hidden_name() const override { return temporary_.filename(); }

  void keep() override { is_kept_ = true; }

  void commit() override {
    set_aside();
    naming_file(name, [this] {
      check(std::rename(temporary_.c_str(), target_.c_str()) == 0, "cannot replace the file");
      is_linked_ = false;
      const Descriptor folder(
          open(target_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
      check(!folder.valid() || fsync(folder.number()) == 0 || errno == EINVAL,
            "cannot write the folder");
    });
  }

 private:
  fs::path target_;
  fs::path temporary_;
  bool is_linked_ = false;
  bool is_kept_ = false;
};

}  // namespace

std::unique_ptr<OutputFile> replace_file(const fs::path& path, const fs::path& like) {
  auto replacement = std::make_unique<Replacement>(path);
  naming_file(path.native(), [&] { replacement->create(like); });
  return replacement;
}

std::unique_ptr<OutputFile> write_descriptor(int descriptor, std::string name) {
  Descriptor file(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  naming_file(name, [&] { check(file.valid(), "cannot open the file"); });
  return std::make_unique<DescriptorFile>(std::move(file), std::move(name));
}

void remove_file(const fs::path& path) {
  naming_file(path.native(), [&] {
    check(unlink(path.c_str()) == 0 || errno == ENOENT, "cannot remove the file");
  });
}

std::optional<FileId> identify_file(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  return FileId(status.st_dev, status.st_ino);
}

std::shared_ptr<void> lock_folder(const fs::path& folder) {
  const auto held =
      std::make_shared<Descriptor>(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  for (int waited = 0; waited < kMostLockMilliseconds; ++waited) {
    if (flock(held->number(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  // Closing would not do: a forked child shares the lock.
  return {nullptr, [held](void*) { flock(held->number(), LOCK_UN); }};
}

std::shared_ptr<void> defer_interrupts() {
  sigset_t deferred;
  sigemptyset(&deferred);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) sigaddset(&deferred, signal);
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &deferred, &before);
  return {nullptr, [before](void*) { pthread_sigmask(SIG_SETMASK, &before, nullptr); }};
}

}  // namespace tensorlift
