"""What the package needs of Linux. `windows` has the same names."""

import mmap
import os
import stat
import tempfile
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def temporary_folder() -> str:
    return os.environ.get("TMPDIR") or "/var/tmp"  # On disk, where /tmp is often in RAM.


def native_descriptor(file: IO[bytes]) -> int:
    """What the core takes for an open file."""
    return file.fileno()


def is_pipe(path: str) -> bool:
    return stat.S_ISFIFO(os.stat(path).st_mode)


def private_memory(size_bytes: int) -> mmap.mmap:
    return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)


def grow_and_map(file: IO[bytes], size_bytes: int) -> mmap.mmap:
    _reserve(file, size_bytes)
    return mmap.mmap(file.fileno(), size_bytes)


def scratch_storage(size_bytes: int) -> "torch.UntypedStorage":
    import torch

    with tempfile.NamedTemporaryFile(prefix="tensorlift-", dir=temporary_folder()) as file:
        _reserve(file, size_bytes)
        # Unlike Python's mappings, torch's keep no descriptor.
        whole = torch.UntypedStorage.from_file(file.name, True, size_bytes)
    # A slice, or multiprocessing would take it for its own shared memory.
    storage: torch.UntypedStorage = whole[:size_bytes]
    return storage


def _reserve(file: IO[bytes], size_bytes: int) -> None:
    os.posix_fallocate(file.fileno(), 0, size_bytes)  # Or a full disk would be a SIGBUS.
