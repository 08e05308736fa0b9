"""What the package needs of Windows. `linux` has the same names."""

import mmap
import msvcrt
import os
import sys
import tempfile
from typing import IO, TYPE_CHECKING

assert sys.platform == "win32"  # Tells mypy to check this file only for Windows.

if TYPE_CHECKING:
    import torch


def temporary_folder() -> str:
    return os.environ.get("TMPDIR") or tempfile.gettempdir()


def native_descriptor(file: IO[bytes]) -> int:
    """A handle: a descriptor means nothing outside its C runtime, and the core may have another."""
    return msvcrt.get_osfhandle(file.fileno())


def is_pipe(path: str) -> bool:
    """By name, because os.stat would connect to the pipe, and so use it up."""
    drive, _ = os.path.splitdrive(os.path.normcase(path))
    return drive.endswith("\\pipe")


def private_memory(size_bytes: int) -> mmap.mmap:
    return mmap.mmap(-1, size_bytes)


def grow_and_map(file: IO[bytes], size_bytes: int) -> mmap.mmap:
    # The mapping claims the room on disk. `truncate` would write it all, as zeros.
    return mmap.mmap(file.fileno(), size_bytes)


def scratch_storage(size_bytes: int) -> "torch.UntypedStorage":
    import torch

    # torch's from_file cannot open a file that is deleted on close, as temporary ones are.
    with tempfile.TemporaryFile(prefix="tensorlift-", dir=temporary_folder()) as file:
        memory = grow_and_map(file, size_bytes)
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
