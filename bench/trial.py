"""One load in a process of its own: timed, measured, then checked."""

import ctypes
import gc
import importlib
import mmap
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import machine
import torch
from ceilings import ceiling
from loaders import LOADERS, Load, Loader
from workloads import State, Workload, comparable_cast, digest

CEILING = "ceiling"

# Importing torch takes longer than most loads, so trials are forked from a server that has done
# that and nothing else: it has no CUDA context and no OpenMP threads, which a fork would break.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["torch", "numpy"])


class TrialError(Exception):
    """The load failed, timed out or returned the wrong tensors."""


@dataclass(frozen=True)
class Case:
    """What one table of the report measures."""

    workload: Workload
    device: str
    cache: str
    recycles_memory: bool = False

    @property
    def watches_device(self) -> bool:
        return self.device != "cpu" and self.cache == "warm"

    def loader(self, name: str) -> Loader:
        return ceiling(self.device, self.cache) if name == CEILING else LOADERS[name]


@dataclass(frozen=True)
class Sample:
    seconds: float
    extra_rss_bytes: int
    extra_device_bytes: int | None
    cached_fraction: float  # Of the file, just before the load.
    late_imports: list[str]  # Modules imported while the clock ran.


@dataclass(frozen=True)
class Trial:
    case: Case
    name: str
    setting: str
    imports: frozenset[str]  # What earlier trials imported while the clock ran.
    checks: bool = False
    watches_device: bool = False  # That spoils the time.
    limit_seconds: float = 0  # If not 0, the load is abandoned after this long.


def run(trial: Trial, timeout: float) -> Sample:
    answers, answer = _PROCESSES.Pipe(duplex=False)
    with answers, tempfile.NamedTemporaryFile("r", errors="replace") as log:
        with answer:
            process = _PROCESSES.Process(target=_main, args=(trial, answer, log.name))
            process.start()
        outcome = None
        try:
            if not answers.poll(timeout):
                raise TrialError(f"timed out after {timeout:g} s")
            with suppress(EOFError):
                outcome = answers.recv()
            process.join(timeout)
        finally:
            process.kill()
            process.join()  # Giving its memory back must not slow the next trial.
        if process.exitcode == -signal.SIGALRM:
            raise TrialError(f"abandoned after {trial.limit_seconds:.3f} s")
        if isinstance(outcome, str):
            raise TrialError(f"failed: {outcome}")
        if process.exitcode != 0 or outcome is None:
            last_line = log.read().strip().rpartition("\n")[2]
            raise TrialError(f"failed (exit status {process.exitcode}): {last_line}")
        return outcome


def _seconds_to_touch(state: State) -> float:
    """Reads a byte of every page. Finding the pages is the benchmark's work, and is not timed."""
    runs: list[list[int]] = []
    for start, size_bytes in sorted((t.data_ptr(), t.nbytes) for t in state.values()):
        if runs and start - runs[-1][1] < mmap.PAGESIZE:
            runs[-1][1] = max(runs[-1][1], start + size_bytes)
        else:
            runs.append([start - start % mmap.PAGESIZE, start + size_bytes])
    memories = [(ctypes.c_char * (end - start)).from_address(start) for start, end in runs]
    pages = [torch.frombuffer(memory, dtype=torch.uint8)[:: mmap.PAGESIZE] for memory in memories]
    started = time.perf_counter()
    for first_bytes in pages:
        first_bytes.sum(dtype=torch.uint8)
    return time.perf_counter() - started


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


def _check(state: State, case: Case, casts: bool) -> None:
    devices = {str(tensor.device) for tensor in state.values()}
    if devices != {case.device}:
        raise TrialError(f"wrong result: tensors on {sorted(devices)}, not on {case.device}")
    wanted = case.workload.digest
    if casts:
        if dtypes := {tensor.dtype for tensor in state.values()} - {torch.bfloat16}:
            raise TrialError(f"wrong result: {dtypes.pop()}, not bfloat16")
        wanted, state = case.workload.bfloat16_digest, comparable_cast(state)
    if digest(state) != wanted:
        raise TrialError("wrong result: the tensors differ from those that were saved")


def _prepare(trial: Trial, loader: Loader, path: str) -> Load:
    device = trial.case.device
    if device != "cpu":
        torch.cuda.set_device(device)
        torch.ones(1).to(device)  # Creates the context.
    load = loader.prepare(path, device, **loader.settings[trial.setting])
    for module in sorted(trial.imports):
        with suppress(ImportError):  # Not everything in sys.modules can be imported by its name.
            importlib.import_module(module)
    machine.copy_inherited_pages()
    if loader.second_load:
        load()
    gc.collect()
    if device != "cpu":
        torch.cuda.synchronize()
    if loader.second_load:
        torch.cuda.empty_cache()  # Like the first load, the second pays for its device memory.
    return load


def _measure(trial: Trial) -> Sample:
    case, loader = trial.case, trial.case.loader(trial.name)
    path = case.workload.files[loader.format]
    data_bytes = case.workload.data_bytes
    on_gpu = case.device != "cpu"
    load = _prepare(trial, loader, path)
    machine.set_cache(path, case.cache)
    cached = machine.cached_fraction(path)
    if case.recycles_memory and not (on_gpu or loader.mapped):
        machine.recycle_memory(data_bytes)
    modules = set(sys.modules)
    machine.reset_peak_rss()
    rss_before = machine.peak_rss_bytes()

    signal.setitimer(signal.ITIMER_REAL, trial.limit_seconds)  # Its signal ends the process.
    start = time.perf_counter()
    if trial.watches_device:
        state, device_bytes = _watch_device(load, case.device)
    else:
        state, device_bytes = load(), None
    if on_gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    signal.setitimer(signal.ITIMER_REAL, 0)
    if loader.mapped and not on_gpu:
        seconds += _seconds_to_touch(state)

    if loader.casts:
        data_bytes = sum(tensor.nbytes for tensor in state.values())
    sample = Sample(
        seconds=seconds,
        extra_rss_bytes=machine.peak_rss_bytes() - rss_before - (0 if on_gpu else data_bytes),
        extra_device_bytes=None if device_bytes is None else device_bytes - data_bytes,
        cached_fraction=cached,
        late_imports=sorted(set(sys.modules) - modules),
    )
    if trial.checks and trial.name != CEILING:
        _check(state, case, loader.casts)
    return sample


def _main(trial: Trial, answer: Connection, log_path: str) -> None:
    with open(log_path, "w") as log:  # Loaders print what they like.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    try:
        answer.send(_measure(trial))
    except Exception as error:
        answer.send(" ".join(f"{type(error).__name__}: {error}".split()))
