"""Keeps a model's large parameters out of RAM while it is built.

They stay CPU tensors, and the same objects, so a constructor can compute with them and a seeded
initialisation gives its usual values. Only their memory is a temporary file's.
"""

import collections
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from . import backed, names, state
from .edits import Edits

_EMPTY: Callable[..., torch.Tensor] = torch.empty


class _Waiting(threading.local):
    """Parameters whose memory another tensor shared, usually a local of their constructor."""

    def __init__(self) -> None:
        self.parameters: collections.deque[weakref.ref[torch.Tensor]] = collections.deque(maxlen=8)


_waiting = _Waiting()


def _spill(parameter: torch.Tensor) -> bool:
    """False if it must be tried again."""
    if not backed.is_large(parameter) or backed.is_backed(parameter):
        return True
    if not backed.is_sole_owner(parameter):
        return False
    with torch.inference_mode(parameter.is_inference()), torch.no_grad():
        parameter.data = backed.like(parameter, parameter.dtype).copy_(parameter)
    return True


def _on_parameter(_module: torch.nn.Module, _name: str, parameter: torch.nn.Parameter) -> None:
    if not state.choice.spares_ram or torch.compiler.is_compiling():
        return
    earlier = [reference() for reference in _waiting.parameters]
    _waiting.parameters.clear()
    for each in (*earlier, parameter):
        if each is not None and not _spill(each):
            _waiting.parameters.append(weakref.ref(each))


def _is_constructor(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") == names.__name__:
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "__init__" or not frame.f_code.co_argcount:
        return False
    return isinstance(frame.f_locals.get(frame.f_code.co_varnames[0]), torch.nn.Module)


def _make(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In a module's constructor, a large tensor starts in a file, instead of being copied there."""
    if (
        not state.choice.spares_ram
        or torch.compiler.is_compiling()
        or not kwargs.keys() <= {"dtype", "device"}
        or str(kwargs.get("device") or "cpu") != "cpu"
        or torch._C._len_torch_function_stack()  # A mode, such as a default device.
        or torch._C._len_torch_dispatch_stack()
        or not _is_constructor(sys._getframe(1))
    ):
        return original(*args, **kwargs)
    model = _EMPTY(*args, dtype=kwargs.get("dtype"), device="meta")
    if backed.size_bytes(model) < backed.LARGE_BYTES or not _EMPTY(0).is_cpu:
        return original(*args, **kwargs)
    tensor = backed.zeros(model.shape, model.dtype)
    return tensor if original.__name__ in ("empty", "zeros") else original(*args, out=tensor)


def install(edits: Edits) -> None:
    for name in ("empty", "zeros", "ones", "rand", "randn"):
        edits.wrap(torch, name, _make)
    edits.on_undo(register_module_parameter_registration_hook(_on_parameter).remove)
