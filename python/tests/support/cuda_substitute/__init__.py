"""Two pretend GPUs beneath torch's unmodified CUDA wheel, and the controls that tests have on them.

The library in tests/driver, preloaded, stands in for the CUDA driver and runtime. It does the work
of a stream only when something waits for it, so a missing wait gives wrong data.

Any process may import this package. All but `is_active` and `environment` need the substitute, and
none of them initialises CUDA. harness.py says which tests run under it.
"""

import contextlib
import os
from pathlib import Path

from .library import MISUSE_LOG_VARIABLE, environment, is_active, loaded

__all__ = [
    "count",
    "environment",
    "has_context",
    "is_active",
    "is_initialized",
    "misuses",
    "refusing_batches",
    "refusing_pins",
    "report_later_calls",
    "take_misuses",
]

_TOTALS = (
    "calls",
    "calls_after_fork",
    "copy_calls",
    "pageable_copies",
    "pinned_bytes",
    "pins",
    "streams_created",
)


def count(name):
    """The calls so far of a function of the driver or the runtime, or a total over both.

    calls             of any function
    calls_after_fork  in a fork of a process that had initialised CUDA, where each of them fails
    copy_calls        of any copy function; a batch counts once
    pageable_copies   from or to memory that is not pinned
    pinned_bytes      that are held now
    pins              allocations and registrations of pinned memory that succeeded
    streams_created   torch makes its own all at once, for a GPU's first `torch.cuda.Stream()`
    """
    if name not in _TOTALS and not hasattr(loaded(), name):
        raise ValueError(f"{name!r} is neither a function of the substitute nor in {_TOTALS}")
    return loaded().substitute_count(name.encode())


def is_initialized():
    """Whether the driver is, by torch or anything else. A fork cannot use it afterwards."""
    return loaded().substitute_is_initialized()


def has_context(index):
    return loaded().substitute_has_context(index)


def misuses():
    """The calls of this process that broke a rule, each as "function: reason"."""
    return loaded().substitute_misuses().decode().splitlines()


def take_misuses():
    """Returns and forgets the misuses. Under the harness they include those of child processes."""
    found = misuses()
    loaded().substitute_forget_misuses()
    if log := os.environ.get(MISUSE_LOG_VARIABLE):
        with Path(log).open("a+") as file:
            file.seek(0)
            found = file.read().splitlines()
            file.truncate(0)
    return found


@contextlib.contextmanager
def _switched_on(switch):
    switch(True)
    try:
        yield
    finally:
        switch(False)


def refusing_pins():
    """Within this context, allocating and registering pinned memory fail as out of memory."""
    return _switched_on(loaded().substitute_refuse_pinning)


def refusing_batches():
    """Within this context, the driver does not support batches of copies."""
    return _switched_on(loaded().substitute_refuse_batches)


def report_later_calls():
    """From now on, prints "substitute driver: call of NAME" to stderr for each call of the driver.

    Those of the runtime are left out, and so is cuDevicePrimaryCtxGetState, which torch calls at
    exit. SUBSTITUTE_CUDA_PRINT_CALLS=1 prints them from the start of a process.
    """
    loaded().substitute_print_calls()
