"""What every remote store has in common: its interface, its retries, and its name in messages."""

import re
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from .. import _native
from .._base.errors import CorruptError, Error, first_line

_ATTEMPTS = 5
_FIRST_PAUSE_SECONDS = 0.1  # It doubles.

_T = TypeVar("_T")


class Store(Protocol):
    """One object. Any thread may call it."""

    size: int
    descriptor: int | None  # Of a local copy, if ranges cannot be had.

    def fetch(self, start: int, end: int) -> bytes: ...

    def check_unchanged(self) -> None: ...


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path) is not None


def public_name(url: str) -> str:
    """Without the password or the signature that a URL may hold."""
    return re.sub(r"(?<=://)[^/]*:[^/]*@|\?.*", "", url, flags=re.DOTALL)


def changed(name: str) -> CorruptError:
    return CorruptError(f"{_native.printable(name)}: the object changed while open; load it again")


def retrying(name: str, action: Callable[[], _T]) -> _T:
    """Each file system has errors of its own for a broken connection, so all others are final."""
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            return action()
        except (Error, FileNotFoundError, PermissionError, ValueError, TypeError, MemoryError):
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {public_name(first_line(error))}"
        if attempt < _ATTEMPTS:
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))
    raise OSError(f"{_native.printable(name)}: gave up after {_ATTEMPTS} attempts ({reason})")
