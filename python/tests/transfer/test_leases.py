"""What becomes of mapped tensors, of writers and of the process when a mapped file is changed."""

import ctypes
import faulthandler
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from support.assemble import saved
from support.common import HANG_SECONDS, KIB, MIB, open_descriptors, run_forked
from support.system import needs

import tensorlift

pytestmark = needs("leases")
resource = pytest.importorskip("resource")


def leases_on(path):
    lines = Path("/proc/locks").read_text().splitlines()
    return sum("LEASE" in line and f":{path.stat().st_ino} " in line for line in lines)


def mapped(path):
    tensor = tensorlift.load(path, mmap=True)
    assert leases_on(path) == 1
    return tensor


def thread_count():
    return len(os.listdir("/proc/self/task"))


@pytest.mark.parametrize("command", [["touch"], ["truncate", "--size=0"]], ids=lambda c: c[0])
def test_no_write_is_lost_while_the_lease_breaks(write, command):
    path = write(saved(torch.zeros(10 * MIB, dtype=torch.int32)))
    script = f'until {" ".join(command)} "$0" 2>/dev/null; do :; done'  # They do not wait.

    def job():
        tensor, steps = mapped(path), 0
        with subprocess.Popen(["sh", "-c", script, path]) as writer:
            while writer.poll() is None or leases_on(path):
                tensor.add_(1)
                steps += 1
        assert tensor.min() == tensor.max() == steps

    run_forked(job)


def test_a_real_fault_still_ends_the_process(write, tmp_path):
    path, log = write(b""), tmp_path / "log"

    def job():
        if (child := os.fork()) == 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.alarm(HANG_SECONDS)
            faulthandler.disable()
            for _ in range(2):  # The second break finds Python's handler over the first's.
                path.write_bytes(saved(torch.ones(4)))
                tensor = mapped(path)
                path.write_bytes(b"")
                faulthandler.enable(os.open(log, os.O_WRONLY | os.O_CREAT))
                del tensor
            ctypes.string_at(8)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV

    run_forked(job)
    assert log.read_text().count("Segmentation fault") == 1


def test_a_child_does_not_keep_the_lease_of_a_parent_that_died(write):
    path = write(saved(torch.ones(4)))
    (started, start), (released, release) = os.pipe(), os.pipe()
    if (parent := os.fork()) == 0:
        try:
            _tensor = mapped(path)
            if os.fork() == 0:
                os.close(release)
                os.write(start, b"!")
                os.read(released, 1)
        finally:
            os._exit(0)
    os.close(start)
    try:
        assert os.read(started, 1) == b"!"
        os.waitpid(parent, 0)
        assert leases_on(path) == 0
    finally:
        for descriptor in (started, released, release):
            os.close(descriptor)


def test_a_child_leaves_its_parents_lease_and_can_take_its_own(write):
    first, second = (write(saved(torch.ones(MIB)), name) for name in ("a.pt", "b.pt"))
    tensors = [mapped(first)]

    def job():
        tensors[0] = mapped(second)
        second.write_bytes(b"")
        assert tensors[0].min() == 1

    run_forked(job)
    assert leases_on(first) == 1


def test_mappings_of_one_file_share_a_descriptor_and_a_thread(write):
    path = write(saved(torch.ones(100 * KIB)))

    def job():
        tensors = [mapped(path)]
        before = open_descriptors(), thread_count()
        tensors += [tensorlift.load(path, mmap=True) for _ in range(50)]
        assert (open_descriptors(), thread_count()) == before
        path.write_bytes(b"")
        assert all(tensor.min() == 1 for tensor in tensors)

    run_forked(job)


def test_more_mapped_files_than_descriptors(write):
    paths = [write(saved(torch.full((9,), at)), f"{at}.pt") for at in range(400)]

    def job():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        before = thread_count()
        tensors = [tensorlift.load(path, mmap=True) for path in paths]
        assert len(open_descriptors()) < 160
        assert thread_count() <= before + 2
        for path in paths:
            path.write_bytes(b"")
        assert [int(tensor[8]) for tensor in tensors] == list(range(400))

    run_forked(job)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_load_needs_no_thread(write, mmap):
    path = write(saved(torch.ones(4 * MIB)))

    def job():
        libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
        assert libc.pthread_setattr_default_np(attributes) == 0
        with pytest.raises(RuntimeError, match="thread"):
            threading.Thread().start()
        assert tensorlift.load(path, mmap=mmap).min() == 1

    run_forked(job)
