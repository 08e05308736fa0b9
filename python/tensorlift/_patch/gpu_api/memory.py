"""The memory of a device that is shown as CUDA."""

import functools
from typing import Any

import torch

from ..._base.adapters import adapters
from ..._devices import directml
from .. import state
from ..edits import Edits
from .answers import Answer, always, own

# Libraries leave on the CPU, without a word, whatever they think will not fit. With this much they
# leave nothing, and a device that is too small says so itself.
_AMPLE_BYTES = 1 << 40

_COUNTERS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_ACTIONS = (
    *("empty_cache", "empty_host_cache", "ipc_collect"),
    *("reset_peak_memory_stats", "reset_accumulated_memory_stats"),
    *("reset_max_memory_allocated", "reset_max_memory_cached"),
)


def free_and_total(device: torch.device, /, *_: Any, **__: Any) -> tuple[int, int]:
    """With a device budget any model fits, since it is streamed."""
    if state.options.budget is not None:
        return _AMPLE_BYTES, _AMPLE_BYTES
    if ask := own(device, "mem_get_info"):
        free, total = ask(device.index)
        return free, total
    if ask := own(device, "get_device_properties"):
        total = ask(device.index).total_memory
    else:
        total = (directml.is_directml(device) and _adapter_bytes(device)) or _AMPLE_BYTES
    return total - _own_or("memory_reserved", 0, device), total


@functools.cache
def _adapter_bytes(device: torch.device) -> int:
    """torch-directml gives only an adapter's name, padded with NULs. Zero if that finds none."""
    name = own(device, "device_name")(device.index).rstrip("\0 ")
    size_bytes = max((a.memory_bytes for a in adapters() if a.description == name), default=0)
    # An integrated GPU has little memory of its own, and works in the host's.
    return size_bytes if size_bytes > 1 << 30 else 0


def _own_or(name: str, default: Any, device: torch.device, /, *_: Any, **__: Any) -> Any:
    ask = own(device, name)
    return ask() if ask else default


def _statistics(device: torch.device, /, *_: Any, **__: Any) -> Any:
    return _own_or("memory_stats", {}, device)


ANSWERS: dict[str, Answer] = {
    "mem_get_info": free_and_total,
    "get_memory_info": free_and_total,
    "memory_stats": _statistics,
    "set_per_process_memory_fraction": always(None),
    "memory_summary": functools.partial(_own_or, "memory_summary", ""),
    **{name: functools.partial(_own_or, name, 0) for name in _COUNTERS},
    **{name: functools.partial(_own_or, name, None) for name in _ACTIONS},
}


_edits = Edits()


def follow_options() -> None:
    """Libraries call `empty_cache` in the module of a tensor's device, which DirectML's lacks."""
    _edits.undo()
    device = state.options.device
    module = None if device is None or device.type == "cpu" else getattr(torch, device.type, None)
    if module is not None and not hasattr(module, "empty_cache"):
        _edits.set(module, "empty_cache", always(None))
