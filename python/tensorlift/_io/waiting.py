"""Waits that end at Ctrl-C, or when the work that they are part of has failed.

Only the main thread gets a KeyboardInterrupt, so every other one asks whether it is still wanted.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from .. import _native
from .._base.background import Background

_POLL_SECONDS = 0.05

_T = TypeVar("_T")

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


def in_parallel(function: Callable[[_T], object], items: Sequence[_T]) -> None:
    """A thread for each item. The first failure ends the waits of the others."""
    stop = threading.Event()

    def run(item: _T) -> None:
        _this_thread.stop = stop
        try:
            with contextlib.suppress(Abandoned):
                function(item)
        except BaseException:
            stop.set()
            raise
        finally:
            _this_thread.stop = None

    workers = []
    try:
        for item in items:
            workers.append(Background("tensorlift-remote", functools.partial(run, item)))
        for worker in workers:
            worker.wait()
    finally:
        stop.set()
    for worker in workers:
        worker.raise_failure()
