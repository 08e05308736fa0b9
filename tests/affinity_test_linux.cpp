// The number of readers follows the CPUs that the caller may use.
#include <sched.h>

#include <future>

#include "support/checks.h"
#include "support/platform.h"

namespace tensorlift::test {
namespace {

// Affinity belongs to a thread, so this narrows it on one of its own.
unsigned threads_used_on(int cpu_count, unsigned at_most) {
  const auto load = [=] {
    cpu_set_t cpus;
    EXPECT_EQ(sched_getaffinity(0, sizeof cpus, &cpus), 0);
    for (std::size_t cpu = 0; CPU_COUNT(&cpus) > cpu_count; ++cpu) CPU_CLR(cpu, &cpus);
    EXPECT_EQ(sched_setaffinity(0, sizeof cpus, &cpus), 0);
    const Checkpoint checkpoint = open_arrays({{"w", std::string(32 * kMiB, 'w')}}, Layout::legacy);
    return checkpoint.load({.transfer = {.threads = at_most}}).stats.threads;
  };
  return std::async(std::launch::async, load).get();
}

TEST(Threads, FollowTheAffinityMask) {
  if (!kHasLinuxAdditions) GTEST_SKIP() << "POSIX ties no thread to a CPU";
  EXPECT_EQ(threads_used_on(1, 0), 1U);
  cpu_set_t cpus;
  ASSERT_EQ(sched_getaffinity(0, sizeof cpus, &cpus), 0);
  if (CPU_COUNT(&cpus) < 2) GTEST_SKIP() << "the rest needs two CPUs";
  EXPECT_EQ(threads_used_on(2, 0), 2U);
  EXPECT_EQ(threads_used_on(2, 1), 1U);
}

}  // namespace
}  // namespace tensorlift::test
