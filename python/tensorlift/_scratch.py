"""Temporary room on disk, for data that must not sit in RAM."""

import contextlib
import itertools
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO


def _folder() -> str:
    return os.environ.get("TMPDIR") or "/var/tmp"  # On disk, where /tmp is often in RAM.


def temporary_file() -> IO[bytes]:
    """A nameless file, which goes when it is closed or the process ends."""
    return tempfile.TemporaryFile(dir=_folder())


def lay_end_to_end(sizes: Iterable[int]) -> list[int]:
    """An aligned offset for each size, then the total."""
    return list(itertools.accumulate(((size // 64 + 1) * 64 for size in sizes), initial=0))


def map_file(file: IO[bytes], size_bytes: int) -> mmap.mmap:
    """Grows the file, and maps it, shared. The mapping outlives the file object."""
    _reserve(file, size_bytes)
    return mmap.mmap(file.fileno(), size_bytes)


@contextlib.contextmanager
def named_scratch(size_bytes: int) -> Iterator[str]:
    """The path of a file of zeros. The name goes with the block; a mapping made in it stays."""
    with tempfile.NamedTemporaryFile(prefix="tensorlift-", dir=_folder()) as file:
        _reserve(file, size_bytes)
        yield file.name


def _reserve(file: IO[bytes], size_bytes: int) -> None:
    try:
        os.posix_fallocate(file.fileno(), 0, size_bytes)  # Or a full disk would be a SIGBUS.
    except OSError as error:
        reason = f"cannot make a temporary file of {size_bytes} bytes: {error.strerror}; set TMPDIR"
        raise OSError(error.errno, reason, _folder()) from None


def mapped_scratch(size_bytes: int) -> mmap.mmap:
    with temporary_file() as file:
        return map_file(file, size_bytes)
