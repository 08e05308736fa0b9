"""What every remote store has in common."""

import re
from typing import Any, Protocol

from .. import _native
from .._base.errors import CorruptError
from .retries import Retrier


class Store(Protocol):
    """One object. Any thread may call it."""

    size: int
    descriptor: int | None  # Of a local copy, if ranges cannot be had.
    retrying: Retrier

    def read_into(self, start: int, out: memoryview) -> None:
        """One attempt. It must not slice `out`: releasing it would leave the slice writable."""

    def check_unchanged(self) -> None: ...


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path) is not None


def resembles_url(path: str) -> bool:
    """Also true of one that has been through `pathlib`, or has something in front."""
    return re.match(r"[^/\\]{2,}:/", path) is not None


def changed(name: str) -> CorruptError:
    return CorruptError(f"{_native.printable(name)}: the object changed while open; load it again")


async def receive(body: Any, out: memoryview) -> None:
    """Writes a response as it arrives, so that no request is held in memory a second time."""
    done, size = 0, len(out)
    while done < size:
        piece = await body.read(size - done)
        if not piece:
            raise ConnectionError(f"got {done} of {size} bytes")
        out[done : done + len(piece)] = piece
        done += len(piece)
