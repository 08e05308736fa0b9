"""The threads and memory that are kept between calls."""

import os
import subprocess
import sys
import threading

from support.assemble import saved
from support.common import large_state, run_forked
from support.compare import assert_same

import tensorlift


def threads():
    return set(os.listdir("/proc/self/task"))


def test_threads_are_reused_until_the_cache_is_emptied(write):
    state = large_state()
    path = write(saved(state))

    def job():
        before = threads()
        tensorlift.load(path)
        kept = threads()
        assert kept > before
        tensorlift.save(tensorlift.load(path), path.with_name("out.pt"))
        assert threads() == kept
        tensorlift.empty_cache()
        while threads() != before:  # The kernel lists a thread for a moment after it is joined.
            threading.Event().wait(0.01)
        assert_same(tensorlift.load(path), state)

    run_forked(job)


def test_a_fork_leaves_no_thread_of_ours_for_python_to_warn_of(write):
    path = write(saved(large_state()))

    def job():
        before = threads()
        tensorlift.load(path)
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        while threads() != before:
            threading.Event().wait(0.01)

    run_forked(job)


def test_the_cache_can_be_emptied_during_a_load(write):
    state = large_state()
    got = tensorlift.load(write(saved(state)), progress=lambda *_: tensorlift.empty_cache())
    assert_same(got, state)


def test_emptying_the_cache_needs_no_torch():
    program = "import sys, tensorlift; tensorlift.empty_cache(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
