"""The loaders under test, and the settings tried for each.

A loader's `prepare(path, device, **setting)` does its imports and returns the call to be timed.
That call closes whatever it opens, so the tensors it returns must stay valid on their own.
"""

import contextlib
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from machine import CORES, MIB
from workloads import State

Load = Callable[[], State | None]  # A ceiling moves bytes and returns no tensors.


@dataclass(frozen=True)
class Loader:
    package: str  # As pip names it.
    format: str
    prepare: Callable[..., Load]
    settings: dict[str, dict[str, Any]] = field(default_factory=lambda: {"": {}})
    mapped: bool = False  # On the CPU its tensors may be pages that nothing has read yet.
    needs_gpu: bool = False
    casts: bool = False  # To bfloat16.
    by_name: bool = False  # It opens the file, then asks for one tensor at a time.
    second_load: bool = False  # The process has loaded the file once, and freed the tensors.

    @property
    def is_ours(self) -> bool:
        return self.package == "tensorlift"

    def is_rival_of(self, ours: "Loader") -> bool:
        """Whether this is a peer that reads the same file's data, through the same kind of call."""
        same_job = (self.format, self.by_name) == (ours.format, ours.by_name)
        return same_job and ours.is_ours and not (self.is_ours or self.mapped)


def _tensorlift(path: str, device: str, **options: Any) -> Load:
    from tensorlift import load

    return lambda: load(path, map_location=device, **options)


def _tensorlift_streams(path: str, device: str) -> Load:
    os.environ["TENSORLIFT_CUDA_ROUTE"] = "streams"
    return _tensorlift(path, device)


def _get_tensor(package: str, path: str, device: str, **options: str) -> Load:
    safe_open = importlib.import_module(package).safe_open

    def load() -> State:
        with safe_open(path, framework="pt", device=device, **options) as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}

    return load


def _torch(path: str, device: str, **options: bool) -> Load:
    with contextlib.suppress(ModuleNotFoundError):  # Only newer versions import this as they load.
        importlib.import_module("torch.utils.serialization")
    return lambda: torch.load(path, map_location=device, weights_only=True, **options)


def _safetensors(path: str, device: str, **options: str) -> Load:
    from safetensors.torch import load_file

    return lambda: load_file(path, device=device, **options)


def _fastsafetensors(
    path: str, device: str, direct: bool, gds: bool = False, bounce_mib: int = 16
) -> Load:
    os.environ["FASTSAFETENSORS_ODIRECT"] = str(int(direct))
    from fastsafetensors import SafeTensorsFileLoader

    importlib.import_module("fastsafetensors.frameworks._torch")
    importlib.import_module("fastsafetensors.dlpack")
    # Each block gets one thread, and the default block of 16 GiB would leave the others idle.
    threads = min(16, 2 * CORES)
    block_bytes = -(-os.path.getsize(path) // (threads * MIB)) * MIB

    def load() -> State:
        loader = SafeTensorsFileLoader(
            None, device, bbuf_size_kb=bounce_mib * 1024, max_threads=threads, nogds=not gds
        )
        with contextlib.closing(loader):
            loader.add_filenames({0: [path]})
            buffer = loader.copy_files_to_device(max_copy_block_size=block_bytes)
            # Since 0.5 the tensors share ownership of the buffer, so they need no clone.
            with contextlib.closing(buffer):
                return {name: buffer.get_tensor(name) for name in loader.get_keys()}

    return load


def _instanttensor(path: str, device: str, backend: str) -> Load:
    os.environ["INSTANTTENSOR_BACKEND"] = backend
    from instanttensor import safe_open

    def load() -> State:
        with safe_open(path, framework="pt", device=device, copy=True) as file:
            return dict(file.tensors())

    return load


def _runai(path: str, device: str, strategy: str, threads: int | None = None) -> Load:
    os.environ["RUNAI_STREAMER_FS_STRATEGY"] = strategy
    if threads:
        os.environ["RUNAI_STREAMER_CONCURRENCY"] = str(threads)
    from runai_model_streamer import SafetensorsStreamer

    def load() -> State:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(path, device=device, owned=True)
            return dict(streamer.get_tensors())

    return load


_OUR_GET = partial(_get_tensor, "tensorlift")
_THEIR_GET = partial(_get_tensor, "safetensors")
_PREAD = {'backend="pread"': {"backend": "pread"}}
_SECOND = {"second load, after torch.cuda.empty_cache()": {}}

LOADERS = {
    "tensorlift": Loader("tensorlift", "pt", _tensorlift),
    "tensorlift-noverify": Loader(
        "tensorlift", "pt", _tensorlift, {"verify=False": {"verify": False}}
    ),
    "tensorlift-safetensors": Loader("tensorlift", "safetensors", _tensorlift),
    "tensorlift-mmap": Loader(
        "tensorlift", "safetensors", _tensorlift, {"mmap=True": {"mmap": True}}, mapped=True
    ),
    "tensorlift-bf16": Loader(
        "tensorlift", "pt", _tensorlift, {"to bfloat16": {"dtype": "bfloat16"}}, casts=True
    ),
    "tensorlift-get": Loader("tensorlift", "safetensors", _OUR_GET, by_name=True),
    "tensorlift-get-pt": Loader("tensorlift", "pt", _OUR_GET, by_name=True),
    "tensorlift-second": Loader(
        "tensorlift", "pt", _tensorlift, _SECOND, needs_gpu=True, second_load=True
    ),
    "tensorlift-safetensors-second": Loader(
        "tensorlift", "safetensors", _tensorlift, _SECOND, needs_gpu=True, second_load=True
    ),
    "tensorlift-streams": Loader(
        "tensorlift",
        "safetensors",
        _tensorlift_streams,
        {"TENSORLIFT_CUDA_ROUTE=streams": {}},
        needs_gpu=True,
    ),
    "torch": Loader("torch", "pt", _torch),
    "torch-mmap": Loader("torch", "pt", _torch, {"mmap=True": {"mmap": True}}, mapped=True),
    "safetensors-mmap": Loader("safetensors", "safetensors", _safetensors, mapped=True),
    "safetensors-pread": Loader("safetensors", "safetensors", _safetensors, _PREAD),
    "safetensors-get": Loader("safetensors", "safetensors", _THEIR_GET, mapped=True, by_name=True),
    "safetensors-get-pread": Loader("safetensors", "safetensors", _THEIR_GET, _PREAD, by_name=True),
    "fastsafetensors": Loader(
        "fastsafetensors",
        "safetensors",
        _fastsafetensors,
        {
            "buffered": {"direct": False},
            "buffered, 64 MiB bounce buffer": {"direct": False, "bounce_mib": 64},
            "direct, 64 MiB bounce buffer": {"direct": True, "bounce_mib": 64},
            "GDS if available": {"direct": True, "gds": True},
        },
    ),
    "instanttensor": Loader(
        "instanttensor",
        "safetensors",
        _instanttensor,
        {
            "direct": {"backend": "URING,AIO"},
            "buffered": {"backend": "BUFFERED"},
            "mmap": {"backend": "MMAP"},
        },
        needs_gpu=True,
    ),
    "runai": Loader(
        "runai-model-streamer",
        "safetensors",
        _runai,
        {
            "direct": {"strategy": "io_uring_direct,libaio_direct,sync_buffered"},
            "buffered io_uring": {"strategy": "io_uring_buffered"},
            "buffered, a thread per core": {"strategy": "sync_buffered", "threads": CORES},
            "buffered, 32 threads": {"strategy": "sync_buffered", "threads": 32},
        },
    ),
}
