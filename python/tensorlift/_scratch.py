"""Temporary room on disk, for data that must not sit in RAM."""

import contextlib
import itertools
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, TYPE_CHECKING

from ._platform import system

if TYPE_CHECKING:
    import torch


def temporary_file() -> IO[bytes]:
    """A file that goes when it is closed or the process ends."""
    return tempfile.TemporaryFile(prefix="tensorlift-", dir=system.temporary_folder())


def lay_end_to_end(sizes: Iterable[int]) -> list[int]:
    """An aligned offset for each size, then the total."""
    return list(itertools.accumulate(((size // 64 + 1) * 64 for size in sizes), initial=0))


def map_file(file: IO[bytes], size_bytes: int) -> mmap.mmap:
    """Grows the file, and maps it, shared. The mapping outlives the file object."""
    with _naming_folder(size_bytes):
        return system.grow_and_map(file, size_bytes)


def mapped_scratch(size_bytes: int) -> mmap.mmap:
    with temporary_file() as file:
        return map_file(file, size_bytes)


def scratch_storage(size_bytes: int) -> "torch.UntypedStorage":
    """Zeros in a temporary file. It holds no descriptor, so there can be thousands."""
    with _naming_folder(size_bytes):
        return system.scratch_storage(size_bytes)


@contextlib.contextmanager
def _naming_folder(size_bytes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = f"cannot make a temporary file of {size_bytes} bytes: {error.strerror}; set TMPDIR"
        raise OSError(error.errno, reason, system.temporary_folder()) from None
