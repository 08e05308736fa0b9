"""Makes a chosen GPU the current one, in every thread, and the one that CUDA calls number 0."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..._compat import private
from ..._compat.lookup import require
from .. import state
from ..edits import Edits

_selected = contextlib.ExitStack()


def _chosen() -> int | None:
    device = state.options.redirect.device
    return device.index if device is not None and device.type == "cuda" else None


def follow_options() -> None:
    """Selects the chosen GPU on this thread, or else the one that it had before."""
    is_in_bad_fork = private.is_in_bad_fork.find()
    if is_in_bad_fork is not None and not is_in_bad_fork():
        _selected.close()
        if (index := _chosen()) is not None:
            _selected.enter_context(torch.cuda.device(index))


def _start_thread(original: Callable[[Any], None], /, thread: threading.Thread) -> None:
    """A new thread is on GPU 0. A failure here would leave `start` waiting for ever."""
    if index := _chosen():
        with contextlib.suppress(RuntimeError):  # As in a forked child, which cannot use CUDA.
            torch.cuda.set_device(index)
    original(thread)


def _index(original: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
    return original(*args, **kwargs) or _chosen() or 0


def install(edits: Edits) -> None:
    require(private.is_in_bad_fork, private.cuda_index, private.cuda_memory_index)
    edits.wrap(threading.Thread, "_bootstrap_inner", _start_thread)
    newer = (private.accelerator_index, private.accelerator_memory_index)
    for name in (private.cuda_index, private.cuda_memory_index, *newer):
        if name.find() is not None:
            edits.wrap_private(name, _index)
