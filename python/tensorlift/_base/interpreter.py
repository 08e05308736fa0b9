"""Holds back, for a short while, what the interpreter does by itself: collections and signals."""

import contextlib
import gc
import signal
import threading
from collections.abc import Iterator

_SIGNALS = signal.valid_signals()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Many new objects set off full collections, which would cost more than making them."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # Otherwise another thread may have paused it, and have just resumed it.
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block is over, and any other signal whose handler might raise."""
    pending: list[int] = []
    with contextlib.ExitStack() as stack:
        stack.callback(_raise_signals, pending)
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, lambda arrived, _frame: pending.append(arrived))
        yield


def _raise_signals(numbers: list[int]) -> None:
    with contextlib.ExitStack() as stack:  # All of them, although the first may raise.
        for number in reversed(dict.fromkeys(numbers)):
            stack.callback(signal.raise_signal, number)
