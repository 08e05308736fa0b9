"""What a load leaves of the process: its garbage collector, and its way of ending."""

import gc
import subprocess
import sys

import pytest
from support.assemble import saved
from support.common import HANG_SECONDS, run_forked
from torch import nn

from tensorlift._base.interpreter import collector_paused


def settings():
    return gc.isenabled(), gc.get_threshold()


@pytest.fixture(autouse=True)
def usual():
    before = settings()
    yield before
    gc.enable()
    gc.set_threshold(*before[1])


def test_a_pause_holds_collections_back_and_leaves_the_collector_on(usual):
    with collector_paused():
        before = gc.get_stats()
        kept = [[] for _ in range(20_000)]
        assert (gc.get_stats(), gc.isenabled(), len(kept)) == (before, True, 20_000)
    assert settings() == usual


@pytest.mark.parametrize("is_during", [False, True], ids=["before", "during"])
@pytest.mark.parametrize(
    "change", [gc.disable, lambda: gc.set_threshold(0), lambda: gc.set_threshold(50, 5, 5)]
)
def test_the_programs_own_setting_stands(usual, change, is_during):
    change()
    want = settings()
    if is_during:
        gc.enable()
        gc.set_threshold(*usual[1])
    with collector_paused():
        if is_during:
            change()
    assert settings() == want


def test_a_pause_that_never_ends_reaches_no_child_and_ends_with_the_next(usual):
    def job():
        assert settings() == usual

    abandoned = collector_paused()
    abandoned.__enter__()
    run_forked(job)
    with collector_paused():
        pass
    assert settings() == usual


PROGRAM = """
import sys, threading, time, torch, tensorlift
from tensorlift import load, load_into, offload, restore, safe_open
path, model = sys.argv[1], torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(50)))
load_into(model, path)

def read_ahead():
    assert len(safe_open(path, host_budget="256KiB").get_tensors()) == 100

def cycle():
    for to in ("source", "disk"):
        offload(model, to)
        restore(model, background=True)
        model(torch.ones(64))

def repeat(work, ran):
    while True:
        work()
        ran.set()
"""


@pytest.fixture
def run(write):
    path = write(saved(nn.Sequential(*(nn.Linear(64, 64) for _ in range(50))).state_dict()))

    def run_program(ending):
        command = [sys.executable, "-c", PROGRAM + ending, path]
        result = subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return run_program


def test_a_process_ends_cleanly_while_daemon_threads_load(run):
    run("""
for work in (lambda: load(path), lambda: load(path), read_ahead, cycle):
    ran = threading.Event()
    threading.Thread(target=repeat, args=(work, ran), daemon=True).start()
    ran.wait()
""")


def test_a_thread_goes_on_after_the_main_one_has_ended(run):
    ending = """
def later():
    threading.main_thread().join()
    read_ahead()
    cycle()
    print("done")
threading.Thread(target=later).start()
"""
    assert run(ending) == "done\n"
