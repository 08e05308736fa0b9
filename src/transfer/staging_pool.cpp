#include "transfer/staging_pool.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>

#include "base/per_process.h"
#include "devices/backends.h"
#include "platform/memory.h"
#include "tensorlift/error.h"

namespace tensorlift {
namespace {

struct PoolEntry {
  std::string kind;
  std::size_t size_bytes;
  std::unique_ptr<Staging> idle;  // Null while it is on loan.
};

// It destroys no staging under its lock: that may wait for a device, or for an interpreter.
class StagingPool {
 public:
  std::unique_ptr<Staging> take(const std::string& kind, std::size_t size_bytes) {
    const std::lock_guard lock(mutex_);
    const auto found = find(kind, size_bytes, true);
    return found == kept_.end() ? nullptr : std::move(found->idle);
  }

  void add_loan(const std::string& kind, std::size_t size_bytes) {
    const std::lock_guard lock(mutex_);
    kept_.push_front({kind, size_bytes, nullptr});
  }

  // With no staging, the pool forgets the loan.
  void end_loan(const std::string& kind, std::size_t size_bytes, std::unique_ptr<Staging> staging) {
    const std::lock_guard lock(mutex_);
    const auto loan = find(kind, size_bytes, false);
    if (loan == kept_.end()) return;  // It was lent before a fork.
    loan->idle = std::move(staging);
    if (loan->idle) return kept_.splice(kept_.begin(), kept_, loan);
    kept_.erase(loan);
  }

  std::size_t count(const std::string& kind, std::size_t size_bytes) {
    const std::lock_guard lock(mutex_);
    return static_cast<std::size_t>(std::ranges::count_if(kept_, [&](const PoolEntry& each) {
      return each.size_bytes == size_bytes && each.kind == kind;
    }));
  }

  std::optional<std::size_t> latest_size(const std::string& kind) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(kept_, kind, &PoolEntry::kind);
    return found == kept_.end() ? std::nullopt : std::optional(found->size_bytes);
  }

  // Ordinary memory goes first, being cheap to get again; then what has waited longest.
  void shrink_to(std::uint64_t most_idle_bytes) {
    std::list<PoolEntry> dropped;
    const std::lock_guard lock(mutex_);
    std::uint64_t idle_bytes = 0;
    for (const PoolEntry& each : kept_) idle_bytes += each.idle ? each.size_bytes : 0;
    for (const bool any_kind : {false, true}) {
      for (auto next = kept_.end(); next != kept_.begin() && idle_bytes > most_idle_bytes;) {
        const auto each = std::prev(next);
        if (each->idle && (any_kind || each->kind == kHostStaging)) {
          idle_bytes -= each->size_bytes;
          dropped.splice(dropped.end(), kept_, each);
        } else {
          next = each;
        }
      }
    }
  }

 private:
  std::list<PoolEntry>::iterator find(const std::string& kind, std::size_t size_bytes,
                                      bool is_idle) {
    return std::ranges::find_if(kept_, [&](const PoolEntry& each) {
      return (each.idle != nullptr) == is_idle && each.size_bytes == size_bytes &&
             each.kind == kind;
    });
  }

  std::mutex mutex_;
  std::list<PoolEntry> kept_;  // What came back last, and so is in the processor's cache, is first.
};

StagingPool& staging_pool() {
  return per_process<StagingPool>();
}

}  // namespace

BorrowedStaging::BorrowedStaging(StagingBudget& budget, std::string kind, std::size_t size_bytes)
    : budget_(budget), kind_(std::move(kind)), size_bytes_(size_bytes) {}

BorrowedStaging::~BorrowedStaging() {
  if (has_failed_ || kind_.empty()) staging_.reset();
  budget_.lent_bytes_ -= size_bytes_;
  if (!kind_.empty()) staging_pool().end_loan(kind_, size_bytes_, std::move(staging_));
}

StagingBudget::StagingBudget(std::uint64_t limit_bytes) : limit_bytes_(limit_bytes) {
  make_room();
}

// Transfers that ran beside this one have left their staging too.
StagingBudget::~StagingBudget() {
  make_room();
}

std::unique_ptr<BorrowedStaging> StagingBudget::borrow(Device& device, std::size_t size_bytes) {
  return lend(device.caps().staging_kind, size_bytes, true,
              [&] { return device.staging(size_bytes); });
}

std::unique_ptr<BorrowedStaging> StagingBudget::borrow_scratch(std::size_t size_bytes) {
  return lend(kHostStaging, size_bytes, true, [&] {
    auto scratch = std::make_unique<PageableStaging>(size_bytes);
    withhold_from_forks(scratch->bytes());  // Or each fork would break up its huge page.
    return scratch;
  });
}

void StagingBudget::preallocate(Device& device, const Sizing& sizing) {
  const std::string kind = device.caps().staging_kind;
  if (kind.empty() || kind == kHostStaging) return;
  const std::size_t size_bytes = sizing.slot_bytes;
  std::size_t held = staging_pool().count(kind, size_bytes);
  // No count of CPUs could want more, and asking for it takes a system call.
  if (held >= sizing.slots) return;
  try {
    for (const std::size_t count = sizing.kept_slots(); held < count; ++held) {
      lend(kind, size_bytes, false, [&] { return device.staging(size_bytes); });
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the transfer that needs it will say.
  }
}

std::unique_ptr<BorrowedStaging> StagingBudget::lend(std::string kind, std::size_t size_bytes,
                                                     bool reuses, const Make& make) {
  std::unique_ptr<BorrowedStaging> loan(new BorrowedStaging(*this, "", size_bytes));
  if (reuses && !kind.empty()) loan->staging_ = staging_pool().take(kind, size_bytes);
  lent_bytes_ += size_bytes;
  if (!loan->staging_) {
    make_room();
    loan->staging_ = make();
    if (!kind.empty()) staging_pool().add_loan(kind, size_bytes);
  }
  loan->kind_ = std::move(kind);
  return loan;
}

void StagingBudget::make_room() {
  staging_pool().shrink_to(limit_bytes_ - std::min<std::uint64_t>(lent_bytes_, limit_bytes_));
}

std::optional<std::size_t> kept_staging_bytes(const std::string& kind) {
  return staging_pool().latest_size(kind);
}

void release_idle_staging() {
  staging_pool().shrink_to(0);
}

}  // namespace tensorlift
