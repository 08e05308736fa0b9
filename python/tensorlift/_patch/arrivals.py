"""Says so at the exit if nothing has reached the runner's device."""

import atexit
import os
import sys
from typing import TypeVar

import torch

from .._devices.names import starts_lazily
from .._devices.routes import route_for
from . import state

T = TypeVar("T")

_awaited: str | None = None  # A type of device, until a tensor has been there.


def await_first(name: str) -> None:
    """`name` is the chosen device's, as the user spelled it."""
    global _awaited
    device = state.options.device
    if device is None or device.type in ("cpu", "meta"):
        return
    if not starts_lazily(device.type):
        route_for(device)  # The tensors with which it tries the device out are not the program's.
    _awaited = device.type
    atexit.register(_say_if_none, name, os.getpid())


def stop_waiting() -> None:
    global _awaited
    _awaited = None


def noted(value: T) -> T:
    """For the result of each function that takes a device. The engine allocates through them."""
    if (
        _awaited is not None
        and not torch.compiler.is_compiling()
        and isinstance(value, torch.Tensor | torch.UntypedStorage)
        and value.device.type == _awaited
        and (isinstance(value, torch.UntypedStorage) or value.numel())
    ):
        stop_waiting()
    return value


def _say_if_none(name: str, process: int) -> None:
    if _awaited is None or process != os.getpid():
        return
    # Compiled code and extensions allocate where the patch does not see it.
    is_started = starts_lazily(_awaited) and getattr(torch, _awaited).is_initialized()
    if not (is_started and getattr(torch, _awaited).max_memory_allocated()):
        print(
            f"tensorlift: this process put nothing on {name}, and so ran on the CPU. The program "
            'must ask for a GPU: pass its own option for that, or add model.to("cuda"), or '
            'device_map="auto" in from_pretrained.',
            file=sys.stderr,
        )
