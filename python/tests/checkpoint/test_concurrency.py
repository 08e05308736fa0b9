"""Threads, forks, signals and the GIL."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.assemble import WRITERS, deflated, saved
from support.common import KIB, MIB, large_state, run_forked, sample_state
from support.compare import assert_same

import tensorlift


@contextlib.contextmanager
def repeating(action):
    """Keeps another thread at `action` for the length of the block."""
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            action()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        future.result()


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


def test_threads_load_at_once(write):
    state = large_state()
    paths = [write(writer(state), form) for form, writer in WRITERS.items()]
    with ThreadPoolExecutor(6) as pool:
        for got in pool.map(tensorlift.load, paths * 3):
            assert_same(got, state)


def test_threads_keep_their_own_options(write):
    state = {"dense": torch.arange(9.0), "sparse": torch.eye(3).to_sparse()}
    path = write(saved(state))
    dtypes = [torch.float16, torch.float64, torch.bfloat16] * 20
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda dtype: tensorlift.load(path, dtype=dtype), dtypes))
    for dtype, got in zip(dtypes, results, strict=True):
        assert_same(got, {name: x.to(dtype) for name, x in state.items()}, exact=False)


def test_a_progress_callback_may_load(write):
    path, inner = write(saved(sample_state())), []
    outer = tensorlift.load(path, progress=lambda *_: inner.append(tensorlift.load(path)))
    assert_same(outer, sample_state())
    assert_same(inner[0], sample_state())


def test_a_child_loads_while_its_parent_was_loading(write):
    state = large_state()
    path = write(saved(state))
    tensorlift.load(path)
    with repeating(lambda: tensorlift.load(path)):
        for _ in range(5):
            run_forked(lambda: assert_same(tensorlift.load(path), state))


def test_an_open_file_serves_a_child_and_then_its_parent(write):
    state = large_state()
    with tensorlift.safe_open(write(saved(state))) as file:
        file.get_tensor("b")
        run_forked(lambda: assert_same(dict(file.tensors()), state))
        assert_same(file.get_tensor("d"), state["d"])


def test_a_load_works_on_one_cpu(write):
    state = large_state()
    path = write(deflated(saved(state)))

    def job():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        assert_same(tensorlift.load(path, host_budget=256 * KIB), state)

    run_forked(job)


def test_the_gil_is_released_while_data_moves(write):
    path = write(deflated(saved(torch.zeros(16 * MIB))))
    ticks, seen = [], []

    def tick():
        ticks.append(None)
        time.sleep(0.0001)

    def job():
        # From here on, the other thread runs only when this one lets go of the GIL.
        sys.setswitchinterval(1000)
        with repeating(tick):
            tensorlift.load(path, progress=lambda *_: seen.append(len(ticks)))
        assert seen[-1] > seen[0]

    run_forked(job)


def test_ctrl_c_stops_a_load_before_its_end():
    data = saved(torch.zeros(16 * MIB))

    class Slow(io.RawIOBase):
        """Delivers 16 MiB a second, and has the user press Ctrl-C after the first."""

        def __init__(self):
            self.file, self.delivered = io.BytesIO(data), 0
            self.seek, self.tell = self.file.seek, self.file.tell
            self.readable = self.seekable = lambda: True

        def readinto(self, buffer):
            count = self.file.readinto(buffer)
            if self.delivered < MIB <= self.delivered + count:
                interrupt()
            self.delivered += count
            time.sleep(count / (16 * MIB))
            return count

    def job():
        file = Slow()
        with pytest.raises(KeyboardInterrupt):
            tensorlift.load(file)
        assert file.delivered < len(data) / 2
        assert_same(tensorlift.load(io.BytesIO(saved([1]))), [1])

    run_forked(job)


@pytest.mark.parametrize("by_path", [True, False], ids=["path", "object"])
def test_ctrl_c_stops_the_wait_for_a_silent_pipe(by_path):
    def job():
        reader, writer = os.pipe()

        def fill_then_interrupt():
            # More than a pipe holds, so the write ends only once the load is reading.
            os.write(writer, saved(large_state())[:MIB])
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        threading.Thread(target=fill_then_interrupt).start()
        with open(reader, "rb") as file, pytest.raises(KeyboardInterrupt):
            tensorlift.load(f"/dev/fd/{reader}" if by_path else file)

    run_forked(job)


def test_a_handled_signal_does_not_disturb_a_load(write):
    state = large_state()
    path = write(deflated(saved(state)))

    def job():
        handled = []
        signal.signal(signal.SIGALRM, lambda *_: handled.append(None))
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        got = tensorlift.load(path, host_budget=256 * KIB)
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert handled
        assert_same(got, state)

    run_forked(job)


@pytest.mark.parametrize("call", ["file.get_tensor('a')", "file.get_tensor('b')", "empty_cache()"])
def test_a_process_ends_cleanly_while_a_daemon_thread_is_at_work(write, call):
    program = f"""if True:
        import sys, threading, time
        from tensorlift import empty_cache, safe_open
        file = safe_open(sys.argv[1], "numpy")
        def work():
            while True:
                {call}
        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.05)
        """
    command = [sys.executable, "-c", program, write(saved(large_state()))]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
