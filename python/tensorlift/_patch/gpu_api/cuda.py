"""Lets an application that was written for CUDA run on another kind of device."""

import types
from collections.abc import Callable
from typing import Any

import torch

from ..._compat import private
from ..._devices import directml
from ..._devices.routes import route_for
from .. import state
from ..edits import Edits
from . import memory
from .answers import Answer, always, install_answers, own


def _name(device: torch.device, /, *_: Any, **__: Any) -> str:
    ask = own(device, "get_device_name") or own(device, "device_name")
    return str(ask(device.index) if ask else device)


def _properties(device: torch.device, /, *_: Any, **__: Any) -> Any:
    total = memory.free_and_total(device)[1]
    return types.SimpleNamespace(name=_name(device), total_memory=total, major=0, minor=0)


def _has_bfloat16(device: torch.device, /, *_: Any, **__: Any) -> bool:
    return route_for(device).holds(torch.bfloat16)


# By the name of a function of torch.cuda: its result for the chosen device, the only one shown.
ANSWERS: dict[str, Answer] = {
    "is_available": lambda device: device.type != "cpu",
    "device_count": lambda device: int(device.type != "cpu"),
    "init": always(None),
    "current_device": always(0),
    "set_device": always(None),
    "get_device_name": _name,
    "get_device_properties": _properties,
    "get_device_capability": always((0, 0)),
    "is_bf16_supported": _has_bfloat16,
    "is_current_stream_capturing": always(False),
    **memory.ANSWERS,
}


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
    install_answers(edits, (torch.cuda, torch.cuda.memory), ANSWERS)
    edits.wrap(torch.cuda.device, "__init__", _select_gpu)
    edits.wrap(torch.Tensor, "pin_memory", _pin_memory)
    edits.wrap(torch.inference_mode, "__enter__", _enter_inference)


def install_for_data_parallel(edits: Edits) -> None:
    edits.wrap_private(private.parallel_device_type, _parallel_device_type)
