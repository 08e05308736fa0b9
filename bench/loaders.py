"""The loaders under test, and the settings tried for each.

A loader's `prepare(path, device, **setting)` does its imports and returns the call to be timed.
That call closes whatever it opens, so the tensors it returns must stay valid on their own.
"""

import contextlib
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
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
    cast: torch.dtype | None = None  # What it makes of the file's tensors.


def _tensorlift(path: str, device: str, **options: Any) -> Load:
    from tensorlift import load

    return lambda: load(path, map_location=device, **options)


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
        "tensorlift", "pt", _tensorlift, {"to bfloat16": {"dtype": "bfloat16"}}, cast=torch.bfloat16
    ),
    "torch": Loader("torch", "pt", _torch),
    "torch-mmap": Loader("torch", "pt", _torch, {"mmap=True": {"mmap": True}}, mapped=True),
    "safetensors-mmap": Loader("safetensors", "safetensors", _safetensors, mapped=True),
    "safetensors-pread": Loader(
        "safetensors", "safetensors", _safetensors, {'backend="pread"': {"backend": "pread"}}
    ),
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
