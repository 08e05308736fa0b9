#include "platform/linux/relocation.h"

#include <poll.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <new>
#include <utility>

#include "platform/path.h"
#include "platform/posix/system.h"

namespace tensorlift {

// Addresses whose faults are retried. The handler can take no lock, so these are reused and never
// freed. `end` is zero in one that is unused.
struct Relocation::Range {
  Range* next;
  std::atomic<std::uintptr_t> begin = 0;
  std::atomic<std::uintptr_t> end = 0;
};

namespace {

using SignalAction = struct sigaction;

constinit std::atomic<Relocation::Range*> retried_ranges = nullptr;

// A program may put its own handler over this one, and pass faults on to it. Each installation is
// therefore a function of its own, which knows its own predecessor; one function would loop.
constexpr std::size_t kHandlerCount = 16;
std::array<SignalAction, kHandlerCount> predecessors;
std::size_t handlers_used = 0;

bool is_retried(const void* pointer) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  for (const auto* range = retried_ranges.load(); range != nullptr; range = range->next) {
    if (address < range->end && address >= range->begin) return true;
  }
  return false;
}

void handle_fault(const SignalAction& predecessor, int signal, siginfo_t* info, void* context) {
  if (info->si_code == SEGV_ACCERR && is_retried(info->si_addr)) {
    const int saved = errno;
    poll(nullptr, 0, 1);
    errno = saved;
  } else if (predecessor.sa_handler == SIG_DFL || predecessor.sa_handler == SIG_IGN ||
             (static_cast<unsigned>(predecessor.sa_flags) & SA_RESETHAND) != 0) {
    // A fault happens again on return, but a signal that was sent does not.
    sigaction(signal, &predecessor, nullptr);
    if (info->si_code <= 0) std::ignore = raise(signal);
  } else if ((predecessor.sa_flags & SA_SIGINFO) != 0) {
    predecessor.sa_sigaction(signal, info, context);
  } else {
    predecessor.sa_handler(signal);
  }
}

template <std::size_t... Number>
constexpr auto make_handlers(std::index_sequence<Number...> /*numbers*/) {
  return std::array{+[](int signal, siginfo_t* info, void* context) {
    handle_fault(predecessors[Number], signal, info, context);
  }...};
}

void install_handler() {
  static constexpr auto kHandlers = make_handlers(std::make_index_sequence<kHandlerCount>());
  SignalAction current{};
  sigaction(SIGSEGV, nullptr, &current);
  if (std::ranges::count(kHandlers, current.sa_sigaction) != 0) return;
  std::size_t number = 0;
  while (number < handlers_used && predecessors[number].sa_handler != current.sa_handler) ++number;
  number = std::min(number, kHandlerCount - 1);
  handlers_used = std::max(handlers_used, number + 1);
  predecessors[number] = current;
  SignalAction action{};
  action.sa_sigaction = kHandlers[number];
  action.sa_mask = current.sa_mask;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | (current.sa_flags & SA_NODEFER);
  sigaction(SIGSEGV, &action, nullptr);
}

Relocation::Range* retry_faults_in(std::span<std::byte> bytes) {
  Relocation::Range* range = retried_ranges;
  while (range != nullptr && range->end != 0) range = range->next;
  if (range == nullptr) {
    range = new (std::nothrow) Relocation::Range{retried_ranges};
    if (range == nullptr) return nullptr;
    retried_ranges = range;
  }
  range->begin = reinterpret_cast<std::uintptr_t>(bytes.data());
  range->end = range->begin + bytes.size();
  return range;
}

bool relocate_piece(std::span<std::byte> piece) {
  constexpr int kWritable = PROT_READ | PROT_WRITE;
  const std::size_t size = piece.size();
  // Populated first, so that writers wait only for the copy.
  void* copy = mmap(nullptr, size, kWritable, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (copy == MAP_FAILED) return false;
  if (mprotect(piece.data(), size, PROT_READ) == 0) {
    std::memcpy(copy, piece.data(), size);
    if (mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, piece.data()) != MAP_FAILED) {
      return true;
    }
    mprotect(piece.data(), size, kWritable);
  }
  munmap(copy, size);
  return false;
}

}  // namespace

Relocation::~Relocation() {
  if (range_ != nullptr) range_->end = 0;
}

bool Relocation::run() {
  // Each piece may stay a region of its own, and a process can have only 65,530 of those.
  constexpr std::size_t kPieceBytes = std::size_t{16} << 20;
  if (range_ == nullptr) range_ = retry_faults_in(mapped_);
  if (range_ == nullptr) return false;
  for (std::size_t done = 0; done < mapped_.size(); done += kPieceBytes) {
    install_handler();
    if (!relocate_piece(mapped_.subspan(done, std::min(kPieceBytes, mapped_.size() - done)))) {
      return false;
    }
  }
  return true;
}

bool Relocation::run_into_file() {
  try {
    const Descriptor copy = create_nameless(temporary_folder(), S_IRUSR | S_IWUSR);
    write_all(copy, 0, mapped_, "cannot copy a mapping");
    return mmap(mapped_.data(), mapped_.size(), PROT_READ, MAP_PRIVATE | MAP_FIXED, copy.number(),
                0) != MAP_FAILED;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace tensorlift
