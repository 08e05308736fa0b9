"""Lets an application that was written for CUDA run on another kind of device."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from .._base.errors import UnsupportedError
from .._compat import private
from .._devices import directml
from .._devices.routes import route_for
from . import state
from .edits import Edits


def _own(device: torch.device, name: str) -> Any:
    """The device's own function of that name, or None."""
    return None if device.type == "cpu" else getattr(getattr(torch, device.type, None), name, None)


def _name(device: torch.device) -> str:
    ask = _own(device, "get_device_name") or _own(device, "device_name")
    return str(ask(device.index) if ask else device)


def _properties(device: torch.device) -> Any:
    ask = _own(device, "get_device_properties")
    total = ask(device.index).total_memory if ask else 0
    return types.SimpleNamespace(name=_name(device), total_memory=total, major=0, minor=0)


def _free_memory(device: torch.device) -> Any:
    if ask := _own(device, "mem_get_info"):
        return ask(device.index)
    raise UnsupportedError(f"{device} cannot say how much of its memory is free")


def _own_or(name: str, default: Any, device: torch.device) -> Any:
    ask = _own(device, name)
    return ask() if ask else default


_COUNTERS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_ACTIONS = ("synchronize", "empty_cache", "ipc_collect", "reset_peak_memory_stats")

# By the name of a function of torch.cuda: its result for the chosen device, the only one shown.
_ANSWERS: dict[str, Callable[[torch.device], Any]] = {
    "is_available": lambda device: device.type != "cpu",
    "device_count": lambda device: int(device.type != "cpu"),
    "current_device": lambda _: 0,
    "set_device": lambda _: None,
    "get_device_name": _name,
    "get_device_properties": _properties,
    "get_device_capability": lambda _: (0, 0),
    "is_bf16_supported": lambda device: route_for(device).holds(torch.bfloat16),
    "is_current_stream_capturing": lambda _: False,
    "mem_get_info": _free_memory,
    **{name: functools.partial(_own_or, name, 0) for name in _COUNTERS},
    **{name: functools.partial(_own_or, name, None) for name in _ACTIONS},
}


def _answer(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """torch itself must hear the truth, or it would go on to call the CUDA driver."""
    device = state.options.device
    caller = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
    if device is None or device.type == "cuda" or caller in ("torch", "tensorlift"):
        return original(*args, **kwargs)
    return _ANSWERS[name](device)


def _select_gpu(original: Callable[..., None], /, self: Any, device: Any) -> None:
    """With a negative index, `with torch.cuda.device(...)` does nothing."""
    original(self, -1 if state.options.replaces_cuda else device)


def _pin_memory(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
    return self if state.options.replaces_cuda else original(self, *args, **kwargs)


def _parallel_device_type(original: Callable[[], Any], /) -> Any:
    """With no type of device, DataParallel just calls its module."""
    kind = original()
    is_directml = kind == "privateuseone" and directml.is_directml(torch.device(kind))
    return None if state.options.replaces_cuda or is_directml else kind


def _enter_inference(original: Callable[[Any], None], /, self: Any) -> None:
    """DirectML's operators fail on inference tensors; no_grad gives the same results."""
    device = state.options.device
    if not self.mode or device is None or not directml.is_directml(device):
        return original(self)
    context = torch.no_grad()
    private.inference_context.set(self, context)  # What torch's `__exit__` leaves.
    context.__enter__()


def install(edits: Edits) -> None:
    for name in _ANSWERS:
        edits.wrap(torch.cuda, name, functools.partial(_answer, name))
    edits.wrap(torch.cuda.device, "__init__", _select_gpu)
    edits.wrap(torch.Tensor, "pin_memory", _pin_memory)
    edits.wrap(torch.inference_mode, "__enter__", _enter_inference)


def install_for_data_parallel(edits: Edits) -> None:
    edits.wrap_private(private.parallel_device_type, _parallel_device_type)
