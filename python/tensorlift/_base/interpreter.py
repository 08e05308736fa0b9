"""Holds back, for a short while, what the interpreter does by itself: collections and signals."""

import contextlib
import gc
import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Iterator

_SIGNALS = signal.valid_signals()

# New objects between collections during a pause. No program would choose this number, so any other
# is the program's own setting.
_PAUSED_THRESHOLD = 100_003
_usual_threshold = gc.get_threshold()[0]


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Many new objects set off full collections, which would cost more than making them.

    The collector stays on, and only runs more rarely. `gc.disable` would leave no way to tell
    whether another thread of the program had called it too.
    """
    global _usual_threshold
    try:
        threshold = gc.get_threshold()[0]
        if 0 < threshold < _PAUSED_THRESHOLD:
            _usual_threshold = threshold
            gc.set_threshold(_PAUSED_THRESHOLD)
        yield
    finally:
        _resume_collector()


def _resume_collector() -> None:
    """Ends every thread's pause, and so also one whose own end a Ctrl-C cut short."""
    if gc.get_threshold()[0] == _PAUSED_THRESHOLD:
        gc.set_threshold(_usual_threshold)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_resume_collector)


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


def has_torch() -> bool:
    return sys.modules.get("torch") is not None or importlib.util.find_spec("torch") is not None


def require_torch(what: str) -> None:
    if not has_torch():
        raise ModuleNotFoundError(
            f'{what} needs torch: pip install "tensorlift[torch]". Without it, there are the '
            'command and safe_open(..., framework="numpy").',
            name="torch",
        )
