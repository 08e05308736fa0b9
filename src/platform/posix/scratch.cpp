#include "platform/scratch.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cstdlib>
#include <mutex>
#include <unordered_set>

#include "base/bytes.h"
#include "platform/path.h"
#include "platform/posix/system.h"

namespace tensorlift {
namespace {

// A file system that cannot punch holes gets its room back only when a whole file goes.
constexpr std::uint64_t kScratchFileBytes = std::uint64_t{16} << 30;

struct ScratchFile {
  Descriptor descriptor;  // Closed at a fork, after which two processes rely on the file's bytes.
  std::filesystem::path folder;
  std::uint64_t size_bytes = 0;
};

class ScratchRegion;

// The mutex guards every region and file too.
struct ScratchRegistry {
  std::mutex mutex;
  std::unordered_set<ScratchRegion*> regions;
  std::weak_ptr<ScratchFile> current;
};

ScratchRegistry& scratch_registry();

[[noreturn]] void fail_scratch(int code, std::uint64_t size_bytes, const ScratchFile& file) {
  fail_system(code, fmt::format("cannot keep {} bytes in a temporary file in {} (set TMPDIR)",
                                size_bytes, printable(path_text(file.folder))));
}

class ScratchRegion final : public Scratch {
 public:
  // Takes the next bytes of the file. The caller holds the mutex.
  ScratchRegion(std::shared_ptr<ScratchFile> file, std::uint64_t size_bytes)
      : file_(std::move(file)),
        offset_(static_cast<off_t>(file_->size_bytes)),
        size_bytes_(size_bytes),
        mapped_bytes_(round_up(size_bytes + 1, static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE)))) {
    const int number = file_->descriptor.number();
    if (ftruncate(number, offset_ + static_cast<off_t>(mapped_bytes_)) != 0) {
      fail_scratch(errno, size_bytes, *file_);
    }
    scratch_registry().regions.insert(this);
    data_ = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, number, offset_);
    if (data_ == MAP_FAILED) {
      const int code = errno;
      scratch_registry().regions.erase(this);
      fail_scratch(code, size_bytes, *file_);
    }
    file_->size_bytes += mapped_bytes_;
  }

  ~ScratchRegion() override {
    const std::lock_guard lock(scratch_registry().mutex);
    scratch_registry().regions.erase(this);
    munmap(data_, mapped_bytes_);
    if (file_->descriptor.valid() && file_.use_count() > 1) {
      release_room(file_->descriptor, static_cast<std::uint64_t>(offset_), mapped_bytes_);
    }
    file_.reset();
  }

  std::span<std::byte> bytes() const override {
    return {static_cast<std::byte*>(data_), size_bytes_};
  }

  void reserve(std::uint64_t offset, std::uint64_t size_bytes) override {
    const std::lock_guard lock(scratch_registry().mutex);
    if (is_detached_ || size_bytes == 0 || !file_->descriptor.valid()) return;
    const int code =
        claim_room(file_->descriptor, static_cast<std::uint64_t>(offset_) + offset, size_bytes);
    if (code != 0) fail_scratch(code, size_bytes, *file_);
  }

  void detach() override {
    const std::lock_guard lock(scratch_registry().mutex);
    remap_private();
  }

  bool is_detached() const override {
    const std::lock_guard lock(scratch_registry().mutex);
    return is_detached_;
  }

  void remap_private() {
    const std::span mapped(static_cast<std::byte*>(data_), mapped_bytes_);
    is_detached_ = is_detached_ || make_mapping_private(mapped, file_->descriptor, offset_);
  }

  void close_file() { file_->descriptor = Descriptor(); }

 private:
  std::shared_ptr<ScratchFile> file_;
  off_t offset_;
  std::size_t size_bytes_;
  std::size_t mapped_bytes_;
  void* data_ = nullptr;
  bool is_detached_ = false;
};

void detach_scratch_for_fork() {
  ScratchRegistry& registry = scratch_registry();
  registry.mutex.lock();
  for (ScratchRegion* region : registry.regions) region->remap_private();
  for (ScratchRegion* region : registry.regions) region->close_file();
  registry.current.reset();
}

// Never destroyed: tensors outlive static objects.
ScratchRegistry& scratch_registry() {
  static auto* const kRegistry = new ScratchRegistry;
  return *kRegistry;
}

void unlock_scratch() {
  scratch_registry().mutex.unlock();
}

[[maybe_unused]] const int kDetachesScratch =
    pthread_atfork(detach_scratch_for_fork, unlock_scratch, unlock_scratch);

}  // namespace

std::shared_ptr<Scratch> allocate_scratch(std::uint64_t size_bytes) {
  const std::filesystem::path folder = temporary_folder();
  const std::lock_guard lock(scratch_registry().mutex);
  std::shared_ptr<ScratchFile> file = scratch_registry().current.lock();
  if (!file || file->folder != folder || file->size_bytes > kScratchFileBytes) {
    std::string path = folder / "tensorlift-XXXXXX";
    file = std::make_shared<ScratchFile>(ScratchFile{Descriptor(), folder});
    file->descriptor = Descriptor(mkostemp(path.data(), O_CLOEXEC));
    if (!file->descriptor.valid()) fail_scratch(errno, size_bytes, *file);
    unlink(path.c_str());
    scratch_registry().current = file;
  }
  return std::make_shared<ScratchRegion>(std::move(file), size_bytes);
}

std::shared_ptr<Scratch> map_scratch(int descriptor, std::uint64_t size_bytes) {
  auto file = std::make_shared<ScratchFile>(ScratchFile{Descriptor(), temporary_folder()});
  const std::lock_guard lock(scratch_registry().mutex);
  file->descriptor = Descriptor(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  if (!file->descriptor.valid()) fail_scratch(errno, size_bytes, *file);
  return std::make_shared<ScratchRegion>(std::move(file), size_bytes);
}

std::size_t scratch_count() {
  const std::lock_guard lock(scratch_registry().mutex);
  return scratch_registry().regions.size();
}

}  // namespace tensorlift
