#include "platform/posix/mapping.h"

#include <pthread.h>
#include <sys/mman.h>

#include <csignal>
#include <future>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <system_error>
#include <thread>
#include <tuple>

#include "platform/linux/proc.h"
#include "platform/linux/relocation.h"
#include "platform/linux/thread_id.h"
#include "platform/posix/system.h"
#include "platform/threads.h"

namespace tensorlift {
namespace {

// Sent to the watching thread alone. Its default action is none, should one ever go astray.
constexpr int kLeaseSignal = SIGURG;

// So many files get a lease however many descriptors the program itself has open.
constexpr std::size_t kAssuredLeases = 64;

using FileId = std::pair<dev_t, ino_t>;

struct LeasedMapping : Mapping {
  LeasedMapping(std::span<std::byte> bytes, FileId id, bool writable)
      : Mapping{bytes.data()},
        size_bytes(bytes.size()),
        file(id),
        is_writable(writable),
        relocation(bytes) {}

  LeasedMapping(const LeasedMapping&) = delete;
  LeasedMapping& operator=(const LeasedMapping&) = delete;
  ~LeasedMapping();

  // The system makes a writer wait only so long, and a large copy can take longer.
  void leave(const Descriptor& leased) {
    const auto stamp = [&] {
      FileStatus status{};
      fstat(leased.number(), &status);
      return std::tuple(status.st_size, time_written(status).tv_sec, time_written(status).tv_nsec);
    };
    const auto before = stamp();
    has_left_file = relocation &&
                    ((!is_writable && relocation->run_into_file()) || relocation->run()) &&
                    stamp() == before;
  }

  std::size_t size_bytes;
  FileId file;
  bool is_writable;
  std::optional<Relocation> relocation;
};

class Leases {
 public:
  // Never destroyed: mappings may outlive static objects.
  static Leases& of_process() {
    static auto* const leases = new Leases;
    return *leases;
  }

  std::mutex& mutex() { return mutex_; }

  void add(LeasedMapping& mapping, const Descriptor& file) {
    std::unique_lock lock(mutex_);
    if (leases_.contains(mapping.file) || (start_watcher() && acquire(mapping.file, file))) {
      leases_.at(mapping.file).mappings.insert(&mapping);
      mapping.is_leased = true;
    }
    stop_watcher_if_idle(lock);
  }

  void remove(LeasedMapping& mapping) {
    std::unique_lock lock(mutex_);
    mapping.relocation.reset();
    if (const auto lease = leases_.find(mapping.file); lease != leases_.end()) {
      lease->second.mappings.erase(&mapping);
      if (lease->second.mappings.empty()) release(lease);
    }
    stop_watcher_if_idle(lock);
  }

  // In a forked child. A lease lasts while any process has its descriptor, so the child closes its
  // copies; unlocking them would end the parent's leases.
  void abandon() {
    for (const auto& [file, lease] : leases_) {
      for (LeasedMapping* mapping : lease.mappings) mapping->is_leased = false;
    }
    leases_.clear();
    std::ignore = watcher_.release();
    watcher_id_ = 0;
  }

 private:
  struct Lease {
    Descriptor descriptor;
    std::set<LeasedMapping*> mappings{};
  };

  using Table = std::map<FileId, Lease>;

  bool acquire(FileId id, const Descriptor& file) {
    // A lease belongs to an open file, and the caller's may be shared with other processes.
    Descriptor own = reopen_by_proc(file, O_RDONLY | O_NONBLOCK);
    if (!own.valid() || (leases_.size() >= kAssuredLeases && !own.is_in_first(2))) return false;
    const int number = own.number();
    const f_owner_ex owner{F_OWNER_TID, watcher_id_};
    if (fcntl(number, F_SETSIG, kLeaseSignal) != 0 || fcntl(number, F_SETOWN_EX, &owner) != 0 ||
        fcntl(number, F_SETLEASE, F_RDLCK) != 0) {
      return false;
    }
    leases_.emplace(id, Lease{std::move(own)});
    return true;
  }

  Table::iterator release(Table::iterator lease) {
    for (LeasedMapping* mapping : lease->second.mappings) mapping->is_leased = false;
    // Closing would not do while a process that is being spawned has a copy.
    fcntl(lease->second.descriptor.number(), F_SETLEASE, F_UNLCK);
    return leases_.erase(lease);
  }

  bool start_watcher() {
    if (watcher_) return true;
    std::promise<pid_t> started;
    std::future<pid_t> id = started.get_future();
    try {
      watcher_ = std::make_unique<std::thread>(&Leases::watch, this, std::move(started));
    } catch (const std::system_error&) {
      return false;
    }
    watcher_id_ = id.get();
    return true;
  }

  void stop_watcher_if_idle(std::unique_lock<std::mutex>& lock) {
    if (!watcher_ || !leases_.empty()) return;
    const std::unique_ptr<std::thread> watcher = std::move(watcher_);
    watcher_id_ = 0;
    pthread_kill(watcher->native_handle(), kLeaseSignal);
    lock.unlock();
    watcher->join();
  }

  void watch(std::promise<pid_t> started) {
    block_signals();
    started.set_value(thread_id());
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, kLeaseSignal);
    for (;;) {
      sigwaitinfo(&signals, nullptr);
      const std::lock_guard lock(mutex_);
      if (watcher_id_ != thread_id()) return;
      // One signal may stand for several breaks.
      for (auto lease = leases_.begin(); lease != leases_.end();) {
        if (fcntl(lease->second.descriptor.number(), F_GETLEASE) == F_RDLCK) {
          ++lease;
          continue;
        }
        for (LeasedMapping* mapping : lease->second.mappings) {
          mapping->leave(lease->second.descriptor);
        }
        lease = release(lease);
      }
    }
  }

  std::mutex mutex_;
  Table leases_;
  std::unique_ptr<std::thread> watcher_;
  pid_t watcher_id_ = 0;
};

void before_fork() {
  mappings_mutex().lock();
}

void after_fork() {
  mappings_mutex().unlock();
}

void after_fork_in_child() {
  Leases::of_process().abandon();
  after_fork();
}

[[maybe_unused]] const int kLeavesLeasesToParent =
    pthread_atfork(before_fork, after_fork, after_fork_in_child);

LeasedMapping::~LeasedMapping() {
  Leases::of_process().remove(*this);
  munmap(data, size_bytes);
}

}  // namespace

std::shared_ptr<Mapping> map_private(const Descriptor& file, std::size_t size_bytes,
                                     bool is_writable) {
  const FileStatus status = status_of(file);
  // Without MAP_NORESERVE the kernel refuses a writable mapping that is larger than RAM.
  void* address = mmap(nullptr, size_bytes, is_writable ? PROT_READ | PROT_WRITE : PROT_READ,
                       MAP_PRIVATE | MAP_NORESERVE, file.number(), 0);
  if (address == MAP_FAILED) return nullptr;
  auto mapping =
      std::make_shared<LeasedMapping>(std::span(static_cast<std::byte*>(address), size_bytes),
                                      FileId{status.st_dev, status.st_ino}, is_writable);
  Leases::of_process().add(*mapping, file);
  return mapping;
}

std::mutex& mappings_mutex() {
  return Leases::of_process().mutex();
}

}  // namespace tensorlift
