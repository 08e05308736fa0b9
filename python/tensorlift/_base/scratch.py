"""Temporary room on disk, for data that must not sit in RAM."""

import contextlib
import itertools
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

from .. import _native
from .platform import system

_PREFIX = "tensorlift-"


def temporary_file() -> IO[bytes]:
    """A file that goes when it is closed or the process ends."""
    return tempfile.TemporaryFile(prefix=_PREFIX, dir=_folder())


def lay_end_to_end(sizes: Iterable[int]) -> list[int]:
    """An aligned offset for each size, then the total."""
    return list(itertools.accumulate(((size // 64 + 1) * 64 for size in sizes), initial=0))


def map_file(file: IO[bytes], size_bytes: int) -> mmap.mmap:
    """Grows the file, and maps it, shared. The mapping outlives the file object."""
    with _naming_folder(size_bytes):
        system.reserve(file, size_bytes)
        return mmap.mmap(file.fileno(), size_bytes)


def mapped_scratch(size_bytes: int) -> mmap.mmap:
    with temporary_file() as file:
        return map_file(file, size_bytes)


def reserved_scratch(size_bytes: int) -> _native.Scratch:
    """For memory that outlives a call: it needs no descriptor, and a fork does not share it."""
    scratch = _native.allocate_scratch(size_bytes)
    scratch.reserve(0, size_bytes)
    return scratch


def _folder() -> str:
    return os.fspath(_native.temporary_folder())


@contextlib.contextmanager
def _naming_folder(size_bytes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = f"cannot make a temporary file of {size_bytes} bytes: {error.strerror}; set TMPDIR"
        raise OSError(error.errno, reason, _folder()) from None
