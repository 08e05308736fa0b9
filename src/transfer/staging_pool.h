// Staging memory that is kept between transfers, because pinning takes longer than a small load.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "plan/sizing.h"
#include "tensorlift/device.h"

namespace tensorlift {

class StagingBudget;

// Staging on loan. Destroying it gives it back, so no copy may be in flight then.
class BorrowedStaging {
 public:
  BorrowedStaging(const BorrowedStaging&) = delete;
  BorrowedStaging& operator=(const BorrowedStaging&) = delete;
  ~BorrowedStaging();

  Staging& staging() const { return *staging_; }

  // After a failure of its device: it will be destroyed instead, which waits for its copies.
  void mark_failed() { has_failed_ = true; }

 private:
  friend class StagingBudget;

  BorrowedStaging(StagingBudget& budget, std::string kind, std::size_t size_bytes);

  StagingBudget& budget_;
  std::string kind_;
  std::size_t size_bytes_;
  std::unique_ptr<Staging> staging_;
  bool has_failed_ = false;
};

// One transfer's use of the process's pool. What it has borrowed and what lies idle stay within
// `limit_bytes` together, because it destroys idle staging to make room. Any thread may call any
// method. It must outlive its loans.
class StagingBudget {
 public:
  explicit StagingBudget(std::uint64_t limit_bytes);
  StagingBudget(const StagingBudget&) = delete;
  StagingBudget& operator=(const StagingBudget&) = delete;
  ~StagingBudget();

  // Staging of a device that has no `Caps::staging_kind` is made anew, and not kept.
  std::unique_ptr<BorrowedStaging> borrow(Device& device, std::size_t size_bytes);

  // Ordinary memory.
  std::unique_ptr<BorrowedStaging> borrow_scratch(std::size_t size_bytes);

  // Has the pool hold `sizing.kept_slots()` for the device, so that later transfers need make none.
  // Stops short, with no error, if the device will not give that many.
  void preallocate(Device& device, const Sizing& sizing);

 private:
  friend class BorrowedStaging;

  using Make = std::function<std::unique_ptr<Staging>()>;

  std::unique_ptr<BorrowedStaging> lend(std::string kind, std::size_t size_bytes, bool reuses,
                                        const Make& make);
  void make_room();

  std::uint64_t limit_bytes_;
  std::atomic<std::uint64_t> lent_bytes_ = 0;
};

// The size of the staging of this kind that was used last, if the pool has any.
std::optional<std::size_t> kept_staging_bytes(const std::string& kind);

// Destroys all staging that is not on loan.
void release_idle_staging();

}  // namespace tensorlift
