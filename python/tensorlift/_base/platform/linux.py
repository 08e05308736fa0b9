"""What the package needs of Linux. `windows` has the same names."""

import mmap
import os
from typing import IO


def native_descriptor(file: IO[bytes]) -> int:
    """What the core takes for an open file."""
    return file.fileno()


def private_memory(size_bytes: int) -> mmap.mmap:
    return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)


def reserve(file: IO[bytes], size_bytes: int) -> None:
    """Prepares a file to be mapped at that size."""
    os.posix_fallocate(file.fileno(), 0, size_bytes)  # Or a full disk would be a SIGBUS.
