"""Waits that end at Ctrl-C, or when the work that they are part of has failed.

Only the main thread gets a KeyboardInterrupt, so every other one asks whether it is still wanted.
"""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from .. import _native

_POLL_SECONDS = 0.05

_T = TypeVar("_T")
_R = TypeVar("_R")

_this_thread = threading.local()


class Abandoned(BaseException):
    """Ends a thread whose result is not wanted. The caller sees the failure that came first."""


def _check_wanted() -> None:
    stop = getattr(_this_thread, "stop", None)
    if _native.is_transfer_stopping() or (stop is not None and stop.is_set()):
        raise Abandoned


def now() -> float:
    return time.monotonic()


def pause(seconds: float) -> None:
    while seconds > 0:
        _check_wanted()
        time.sleep(min(seconds, _POLL_SECONDS))
        seconds -= _POLL_SECONDS


def run_on(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Unlike fsspec's `sync`, it cancels the coroutine if the wait is cut short."""
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        while not concurrent.futures.wait([future], _POLL_SECONDS).done:
            _check_wanted()
        return future.result()
    finally:
        future.cancel()


def in_parallel(function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
    """A thread for each item. The first failure ends the waits of the others."""
    stop = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(
        len(items), "tensorlift-remote", lambda: setattr(_this_thread, "stop", stop)
    ) as pool:
        try:
            futures = [pool.submit(function, item) for item in items]
            pending = set(futures)
            while pending:
                done, pending = concurrent.futures.wait(pending, _POLL_SECONDS)
                for future in done:
                    future.result()
            return [future.result() for future in futures]
        finally:
            stop.set()
