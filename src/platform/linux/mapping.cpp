#include "platform/linux/mapping.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstring>
#include <future>
#include <span>
#include <thread>

namespace tensorlift {
namespace {

constexpr int kAccess = PROT_READ | PROT_WRITE;

// Sent to the watching thread alone. Its default action is none, should one ever go astray.
constexpr int kLeaseSignal = SIGURG;

bool move_to_anonymous_memory(std::span<std::byte> mapped) {
  constexpr std::size_t kStepBytes = std::size_t{16} << 20;
  for (std::size_t done = 0; done < mapped.size(); done += kStepBytes) {
    const std::size_t size = std::min(kStepBytes, mapped.size() - done);
    void* copy = mmap(nullptr, size, kAccess, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) return false;
    std::memcpy(copy, &mapped[done], size);
    if (mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, &mapped[done]) == MAP_FAILED) {
      munmap(copy, size);
      return false;
    }
  }
  return true;
}

class LeasedMapping : public Mapping {
 public:
  LeasedMapping(std::span<std::byte> mapped, Descriptor lease)
      : Mapping{mapped.data()}, mapped_(mapped), lease_(std::move(lease)) {}

  LeasedMapping(const LeasedMapping&) = delete;
  LeasedMapping& operator=(const LeasedMapping&) = delete;

  ~LeasedMapping() {
    // A forked child has the mapping, but the thread and the lease are its parent's.
    if (watcher_ && process_ == getpid()) {
      stopping_ = true;
      pthread_kill(watcher_->native_handle(), kLeaseSignal);
      watcher_->join();
    } else {
      std::ignore = watcher_.release();
    }
    munmap(mapped_.data(), mapped_.size());
  }

  // Returns once the lease is held, or refused.
  void protect() {
    std::promise<void> asked;
    const std::future<void> answer = asked.get_future();
    watcher_ = std::make_unique<std::thread>(&LeasedMapping::watch, this, std::move(asked));
    answer.wait();
  }

 private:
  void watch(std::promise<void> asked) {
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    const int file = lease_.number();
    const f_owner_ex owner{F_OWNER_TID, gettid()};
    is_leased = fcntl(file, F_SETSIG, kLeaseSignal) == 0 && fcntl(file, F_SETOWN_EX, &owner) == 0 &&
                fcntl(file, F_SETLEASE, F_RDLCK) == 0;
    asked.set_value();
    if (!is_leased) return;

    sigemptyset(&signals);
    sigaddset(&signals, kLeaseSignal);
    while (!stopping_ && fcntl(file, F_GETLEASE) == F_RDLCK) sigwaitinfo(&signals, nullptr);
    if (!stopping_) has_left_file = move_to_anonymous_memory(mapped_);
    fcntl(file, F_SETLEASE, F_UNLCK);
  }

  std::span<std::byte> mapped_;
  Descriptor lease_;
  pid_t process_ = getpid();
  std::atomic<bool> stopping_ = false;
  std::unique_ptr<std::thread> watcher_;
};

}  // namespace

std::shared_ptr<Mapping> map_private(const Descriptor& file, std::size_t size_bytes) {
  // Without MAP_NORESERVE the kernel refuses a writable mapping that is larger than RAM.
  void* address = mmap(nullptr, size_bytes, kAccess, MAP_PRIVATE | MAP_NORESERVE, file.number(), 0);
  if (address == MAP_FAILED) return nullptr;
  const std::span mapped(static_cast<std::byte*>(address), size_bytes);
  auto mapping = std::make_shared<LeasedMapping>(mapped, file.reopen(O_RDONLY));
  mapping->protect();
  return mapping;
}

}  // namespace tensorlift
