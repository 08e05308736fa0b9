"""Makes a chosen GPU the current one, in every thread, and the one that CUDA calls number 0."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from . import state
from .edits import Edits

_selected = contextlib.ExitStack()


def _chosen() -> int | None:
    device = state.choice.redirect.device
    return device.index if device is not None and device.type == "cuda" else None


def follow_choice() -> None:
    """Selects the chosen GPU on this thread, or else the one that it had before."""
    if not torch.cuda._is_in_bad_fork():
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
    edits.wrap(threading.Thread, "_bootstrap_inner", _start_thread)
    accelerator = getattr(torch, "accelerator", None)
    for module in (
        torch.cuda,
        torch.cuda.memory,
        accelerator,
        getattr(accelerator, "memory", None),
    ):
        if hasattr(module, "_get_device_index"):
            edits.wrap(module, "_get_device_index", _index)
