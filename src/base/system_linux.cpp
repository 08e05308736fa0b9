#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <thread>
#include <vector>

#include "base/bytes.h"
#include "base/system.h"

namespace tensorlift {
namespace {

constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

std::uint64_t status_bytes(std::string_view field) {
  std::ifstream status("/proc/self/status");
  std::uint64_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == field) status >> kib;
  }
  return kib << 10;
}

std::atomic<unsigned> forks = 0;
[[maybe_unused]] const int kCountsForks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

unsigned usable_cpus() {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) == 0) return static_cast<unsigned>(CPU_COUNT(&set));
  return std::max(1U, std::thread::hardware_concurrency());  // More CPUs than a cpu_set_t holds.
}

ThreadSettings thread_settings() {
  cpu_set_t cpus{};
  sigset_t signals{};
  sched_getaffinity(0, sizeof cpus, &cpus);
  pthread_sigmask(SIG_BLOCK, nullptr, &signals);
  return {std::bit_cast<decltype(ThreadSettings::cpus)>(cpus),
          std::bit_cast<decltype(ThreadSettings::blocked_signals)>(signals)};
}

void adopt_thread_settings(const ThreadSettings& settings) {
  const auto cpus = std::bit_cast<cpu_set_t>(settings.cpus);
  const auto signals = std::bit_cast<sigset_t>(settings.blocked_signals);
  sched_setaffinity(0, sizeof cpus, &cpus);  // It refuses the empty set of a failed query.
  pthread_sigmask(SIG_SETMASK, &signals, nullptr);
}

void block_signals() {
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

unsigned fork_depth() {
  return forks;
}

std::uint64_t physical_memory_bytes() {
  return static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

std::uint64_t peak_resident_bytes() {
  // Not getrusage: its peak includes the memory of the parent that forked this process.
  return status_bytes("VmHWM:");
}

std::uint64_t anonymous_resident_bytes() {
  return status_bytes("RssAnon:");
}

bool stderr_is_terminal() {
  return isatty(STDERR_FILENO) != 0;
}

void prefer_huge_pages(std::span<std::byte> bytes) {
  if (bytes.size() < kHugePageBytes) return;
  // Rounding outwards lets neighbouring allocations merge into one region and share the huge page
  // between them. The call fails, harmlessly, on kernels without huge pages.
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
  madvise(bytes.data() - lead, round_up(lead + bytes.size(), page), MADV_HUGEPAGE);
}

void withhold_from_forks(std::span<std::byte> bytes) {
  madvise(bytes.data(), bytes.size(), MADV_DONTFORK);
}

Pages::Pages(std::size_t size_bytes) {
  // A direct read into a huge page is one segment for the disk, instead of 512.
  const std::size_t spare = size_bytes % kHugePageBytes == 0 ? kHugePageBytes : 0;
  void* data =
      mmap(nullptr, size_bytes + spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    fail(ErrorKind::out_of_memory, "the host is out of memory: cannot allocate {} bytes",
         size_bytes);
  }
  const std::size_t lead = spare == 0 ? 0 : (0 - reinterpret_cast<std::uintptr_t>(data)) % spare;
  bytes_ = {static_cast<std::byte*>(data) + lead, size_bytes};
  if (spare == 0) return;
  if (lead != 0) munmap(data, lead);
  munmap(bytes_.data() + size_bytes, spare - lead);
  prefer_huge_pages(bytes_);
}

Pages::~Pages() {
  munmap(bytes_.data(), bytes_.size());
}

// glibc takes blocks of this size from the program break, joins them when they are freed, and gives
// them back to the system only if nothing lies above them. It does so for the main thread alone.
HeapRoom::HeapRoom(std::size_t size_bytes) {
  constexpr std::size_t kBlockBytes = std::size_t{120} << 10;
  if (gettid() != getpid()) return;
  std::vector<std::unique_ptr<void, void (*)(void*)>> blocks;
  blocks.reserve((size_bytes / kBlockBytes) + 1);
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::uintptr_t begin = round_up(reinterpret_cast<std::uintptr_t>(sbrk(0)), page);
  while (blocks.size() < blocks.capacity()) {
    blocks.emplace_back(std::malloc(kBlockBytes), std::free);  // NOLINT(*-no-malloc)
  }
  const std::uintptr_t end = round_down(reinterpret_cast<std::uintptr_t>(sbrk(0)), page);
  if (end <= begin) return;
  fresh_pages_ = {reinterpret_cast<std::byte*>(begin), std::min(end - begin, size_bytes)};
  fence_ = std::move(blocks.back());
}

void fault_in(std::span<std::byte> bytes) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which fails before Linux 5.14.
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
  madvise(bytes.data() - lead, lead + bytes.size(), kPopulateWrite);
}

SharedLibrary::SharedLibrary(std::string name)
    : name_(std::move(name)), handle_(dlopen(name_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
  if (handle_ == nullptr) fail(ErrorKind::unavailable, "{}", dlerror());
}

void* SharedLibrary::find(const char* name) const {
  return dlsym(handle_, name);
}

void* SharedLibrary::symbol(const char* name) const {
  void* found = find(name);
  if (found == nullptr) fail(ErrorKind::unavailable, "{} is too old: it lacks {}", name_, name);
  return found;
}

const char* cuda_driver_name() {
  return "libcuda.so.1";
}

const char* isal_library_name() {
  return "libisal.so.2";
}

}  // namespace tensorlift
