"""One load in a process of its own: timed, measured, then checked."""

import ctypes
import gc
import json
import mmap
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from pathlib import Path

import machine
import torch
from ceilings import ceiling
from loaders import LOADERS, Load, Loader
from workloads import State, Workload, digest

CEILING = "ceiling"


class TrialError(Exception):
    """The load failed, timed out or returned the wrong tensors."""


@dataclass(frozen=True)
class Case:
    """What one table of the report measures."""

    workload: Workload
    device: str
    cache: str
    recycles_memory: bool = False

    def loader(self, name: str) -> Loader:
        return ceiling(self.device, self.cache) if name == CEILING else LOADERS[name]


@dataclass(frozen=True)
class Sample:
    seconds: float
    extra_rss_bytes: int
    extra_device_bytes: int | None
    cached_fraction: float  # Of the file, just before the load.
    late_imports: list[str]  # Modules imported while the clock ran.


def run(case: Case, name: str, setting: str, timeout: float, watch_device: bool = False) -> Sample:
    """Sets the page cache and runs one trial. Watching the device spoils the trial's time."""
    machine.set_cache(case.workload.files[case.loader(name).format], case.cache)
    request = json.dumps([asdict(case), name, setting, watch_device])
    # The answer comes in a file because loaders print what they like.
    with tempfile.NamedTemporaryFile("r") as answer:
        command = [sys.executable, __file__, request, answer.name]
        try:
            done = subprocess.run(command, capture_output=True, errors="replace", timeout=timeout)
        except subprocess.TimeoutExpired:
            raise TrialError(f"timed out after {timeout:g} s") from None
        if done.returncode != 0:
            reason = answer.read() or done.stderr.strip().rpartition("\n")[2]
            raise TrialError(f"failed (exit status {done.returncode}): {reason}")
        return Sample(**json.load(answer))


def _touch(state: State) -> None:
    """Reads a byte of every page, by runs of pages: a call per tensor would outlast some loads."""
    runs: list[list[int]] = []
    for start, size_bytes in sorted((t.data_ptr(), t.nbytes) for t in state.values()):
        if runs and start - runs[-1][1] < mmap.PAGESIZE:
            runs[-1][1] = max(runs[-1][1], start + size_bytes)
        else:
            runs.append([start - start % mmap.PAGESIZE, start + size_bytes])
    for start, end in runs:
        memory = (ctypes.c_char * (end - start)).from_address(start)
        torch.frombuffer(memory, dtype=torch.uint8)[:: mmap.PAGESIZE].sum(dtype=torch.uint8)


def _watch_device(load: Load, device: str) -> tuple[State | None, int]:
    """Loads, and returns the peak asked of torch's allocator plus the peak taken outside it."""

    def outside_bytes() -> int:
        # In this order, an allocation by torch between the two calls cannot raise the peak.
        free, total = torch.cuda.mem_get_info(device)
        return total - free - torch.cuda.memory_reserved(device)

    def load_on_device() -> State | None:
        torch.cuda.set_device(device)  # Each thread has its own current device.
        return load()

    torch.cuda.reset_peak_memory_stats(device)
    held = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    before = peak = outside_bytes()
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load_on_device)
        while not loading.done():
            wait([loading], timeout=0.001)
            peak = max(peak, outside_bytes())
    requested = torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - held
    return loading.result(), requested + peak - before


def _check(state: State, case: Case, cast: torch.dtype | None) -> None:
    devices = {str(tensor.device) for tensor in state.values()}
    if devices != {case.device}:
        raise TrialError(f"wrong result: tensors on {sorted(devices)}, not on {case.device}")
    wanted = case.workload.digest
    if cast is not None:  # Random bits hold NaNs, which have no one right cast.
        saved = torch.load(case.workload.files["pt"], mmap=True, weights_only=True)
        wanted = digest({name: tensor.to(cast).nan_to_num() for name, tensor in saved.items()})
        state = {name: tensor.nan_to_num() for name, tensor in state.items()}
    if digest(state) != wanted:
        raise TrialError("wrong result: the tensors differ from those that were saved")


def _measure(case: Case, name: str, setting: str, watch_device: bool) -> Sample:
    loader = case.loader(name)
    path = case.workload.files[loader.format]
    data_bytes = case.workload.data_bytes
    on_gpu = case.device != "cpu"
    if on_gpu:
        torch.cuda.set_device(case.device)
        torch.ones(1).to(case.device)  # Creates the context.
    load = loader.prepare(path, case.device, **loader.settings[setting])
    if on_gpu:
        torch.cuda.synchronize()
    if case.cache == "warm":  # Again, in case the kernel has reclaimed some during the imports.
        machine.set_cache(path, "warm")
    cached = machine.cached_fraction(path)
    modules = set(sys.modules)
    gc.collect()
    if case.recycles_memory and not on_gpu:
        machine.recycle_memory(data_bytes)
    machine.reset_peak_rss()
    rss_before = machine.peak_rss_bytes()

    start = time.perf_counter()
    state, device_bytes = _watch_device(load, case.device) if watch_device else (load(), None)
    if on_gpu:
        torch.cuda.synchronize()
    elif loader.mapped:
        _touch(state)
    seconds = time.perf_counter() - start

    if loader.cast is not None:
        data_bytes = sum(tensor.nbytes for tensor in state.values())
    sample = Sample(
        seconds=seconds,
        extra_rss_bytes=machine.peak_rss_bytes() - rss_before - (0 if on_gpu else data_bytes),
        extra_device_bytes=None if device_bytes is None else device_bytes - data_bytes,
        cached_fraction=cached,
        late_imports=sorted(set(sys.modules) - modules),
    )
    if name != CEILING:
        _check(state, case, loader.cast)
    return sample


def _main(request: str, answer: Path) -> None:
    fields, *arguments = json.loads(request)
    case = Case(Workload(**fields.pop("workload")), **fields)
    try:
        sample = _measure(case, *arguments)
    except Exception as error:
        answer.write_text(" ".join(f"{type(error).__name__}: {error}".split()))
        raise
    answer.write_text(json.dumps(asdict(sample)))


if __name__ == "__main__":
    _main(sys.argv[1], Path(sys.argv[2]))
