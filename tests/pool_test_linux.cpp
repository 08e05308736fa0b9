// What is kept between transfers, beside forks and signals.
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <future>

#include "driver/control.h"
#include "support/checks.h"
#include "support/platform.h"

namespace tensorlift::test {
namespace {

TEST(Pool, AForkedChildLoadsWithoutItsParentsThreadsOrDriver) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer lets no thread start after a fork";
#endif
  const Arrays arrays = arrays_of({40, 80, 3 * kMiB});
  const Checkpoint checkpoint = open_arrays(arrays);
  checkpoint.load({.map_location = "cuda"});
  checkpoint.load({.map_location = "cpu"});
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    const bool loads = holds(checkpoint.load({.map_location = "cpu"}), arrays) &&
                       holds(checkpoint.load(least_budget("cpu")), arrays);
    empty_cache();
    _exit(loads && substitute::report().calls_after_fork == 0 ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  substitute::reset();
  EXPECT_TRUE(holds(checkpoint.load({.map_location = "cuda"}), arrays));
  EXPECT_EQ(substitute::report().pins, 0U);
}

TEST(Pool, AWaitingThreadTakesNoSignal) {
  open_arrays(arrays_of({3 * kMiB})).load();
  sigset_t awaited;
  sigset_t before;
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &awaited, &before);
  kill(getpid(), SIGUSR1);  // It would end the process on any thread that had not blocked it.
  int received = 0;
  sigwait(&awaited, &received);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  EXPECT_EQ(received, SIGUSR1);
}

TEST(Pool, AKeptThreadRunsOnTheCpusOfEachCaller) {
  if (!kHasLinuxAdditions) GTEST_SKIP() << "POSIX ties no thread to a CPU";
  cpu_set_t all;
  ASSERT_EQ(sched_getaffinity(0, sizeof all, &all), 0);
  if (CPU_COUNT(&all) < 2) GTEST_SKIP() << "it needs two CPUs";
  const Spied file(arrays_of({3 * kMiB}));
  int readers_cpus = 0;
  file.source->before_read = [&](std::uint64_t, std::uint64_t) {
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof cpus, &cpus);
    readers_cpus = CPU_COUNT(&cpus);
  };
  std::async(std::launch::async, [&] {
    cpu_set_t one = all;
    for (std::size_t cpu = 0; CPU_COUNT(&one) > 1; ++cpu) CPU_CLR(cpu, &one);
    sched_setaffinity(0, sizeof one, &one);
    file.checkpoint.load(on_threads("cpu", 1));
  }).get();
  EXPECT_EQ(readers_cpus, 1);
  file.checkpoint.load(on_threads("cpu", 1));
  EXPECT_EQ(readers_cpus, CPU_COUNT(&all));
}

}  // namespace
}  // namespace tensorlift::test
