"""Sample data, the reference loader, and ways to run code apart from the test process."""

import ctypes
import functools
import gc
import json
import multiprocessing
import os
import subprocess
import sysconfig
import time
from pathlib import Path

import pytest
import torch

import tensorlift
from support.compare import assert_same
from support.system import require

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
HANG_SECONDS = 60
CLI = Path(sysconfig.get_path("scripts")) / ("tensorlift.exe" if os.name == "nt" else "tensorlift")

# Every dtype that this version of torch can save.
_SAVED = {*torch.storage._dtype_to_storage_type_map(), *torch.storage._new_dtypes()}
QUANTIZED_DTYPES = [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4]
PLAIN_DTYPES = sorted(_SAVED - set(QUANTIZED_DTYPES), key=str)

BOTH_MODES = pytest.mark.parametrize("weights_only", [True, False], ids=["safe", "unsafe"])


def noise(*shape, dtype=torch.float32, seed=0):
    """Random bits, so that every kind of NaN occurs and a misplaced piece shows."""
    generator = torch.Generator().manual_seed(seed)
    count = torch.Size(shape).numel() * dtype.itemsize
    data = torch.empty(count // 8 + 1, dtype=torch.int64)
    data.random_(-(2**63), None, generator=generator)
    data = data.view(torch.uint8)[:count]
    return (data % 2 if dtype == torch.bool else data.clone()).view(dtype).view(shape)


def sample_state():
    """A flat dict that every format can hold, with its names in sorted order."""
    return {
        "block.bias": noise(7, dtype=torch.float64, seed=1),
        "block.weight": noise(5, 7, seed=2),
        "empty": torch.zeros(0),
        "head": noise(3, 2, 3, dtype=torch.float16, seed=3),
        "mask": noise(5, dtype=torch.uint8, seed=4),
        "step": torch.tensor(12),
    }


def large_state():
    """Tensors that are many times the smallest host budget, among small ones."""
    return {
        "a": noise(3, dtype=torch.int16, seed=1),
        "b": noise(1021, 1031, seed=2),
        **{f"c{index:02}": noise(index + 1, seed=index) for index in range(40)},
        "d": noise(300_007, dtype=torch.float64, seed=3),
    }


def torch_load(source, **options):
    """The reference. The full unpickler is the one that reads every format on every torch."""
    return torch.load(source, weights_only=False, **options)


def assert_loads_like_torch(path, weights_only=None, **options):
    got = tensorlift.load(path, weights_only=weights_only, **options)
    assert_same(got, torch_load(path, **options))
    return got


def diagnosis(path, kind=tensorlift.CorruptError, **options):
    """The message for a bad file, less the file's name, which could supply any word."""
    with pytest.raises(kind) as caught:
        tensorlift.load(path, **options)
    message = str(caught.value)
    assert path.name in message
    assert "weights_only" not in message, "a broken file is no reason to use the unsafe mode"
    return message.replace(str(path), "").replace(path.name, "").lower()


def anonymous_bytes(pid="self"):
    require("linux")
    if pid == "self":  # glibc keeps what is freed inside its heap, and may put a tensor there.
        ctypes.CDLL(None).malloc_trim(0)
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * KIB for line in lines if line.startswith("RssAnon:"))


def run_forked(job):
    """Fails if `job` raises, crashes or hangs in a child. Returns how far its RssAnon rose."""
    require("linux")

    def main():
        torch.set_num_threads(1)  # OpenMP's pool does not survive a fork.
        job()

    child = multiprocessing.get_context("fork").Process(target=main)
    before = peak = anonymous_bytes()
    deadline = time.monotonic() + HANG_SECONDS
    child.start()
    while child.is_alive():
        peak = max(peak, anonymous_bytes(child.pid))
        if time.monotonic() > deadline:
            child.kill()
        child.join(0.001)
    assert child.exitcode == 0, f"the child ended with {child.exitcode}; see its stderr"
    return peak - before


@functools.cache
def _collect_once(_test):
    """Earlier tests' garbage would otherwise close its files in the middle of this one."""
    gc.collect()


def open_descriptors():
    """Less sockets: those of earlier tests close whenever their idle time is up."""
    require("linux")
    _collect_once(os.environ.get("PYTEST_CURRENT_TEST"))
    folder = Path("/proc/self/fd")
    return sorted(path.name for path in folder.iterdir() if path.exists() and not path.is_socket())


def run_cli(*arguments, status=0, **options):
    command = [CLI, *arguments]
    result = subprocess.run(command, capture_output=True, timeout=HANG_SECONDS, **options)
    assert result.returncode == status, result.stderr
    return tuple(text.decode().replace(os.linesep, "\n") for text in (result.stdout, result.stderr))


def cli_json(*arguments, **options):
    return json.loads(run_cli(*arguments, "--json", **options)[0])


def read_bytes():
    """All that this process has read with system calls."""
    require("linux")
    return int(Path("/proc/self/io").read_text().split()[1])
