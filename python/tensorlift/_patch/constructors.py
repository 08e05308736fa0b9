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
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from .._compat import private
from .._compat.lookup import require
from .._compat.queries import may_have_mode
from . import file_backed, ownership, scratch_tensors, state
from .edits import Edits

_EMPTY: Callable[..., torch.Tensor] = torch.empty
_WRAPPERS = f"{__package__}."  # Other parts of the patch wrap the same functions.


class _Shared(NamedTuple):
    """A parameter whose memory another tensor shared, usually a local of its constructor."""

    parameter: weakref.ref[torch.Tensor]
    turns: int  # The parameters that have been registered since.


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.shared: collections.deque[_Shared] = collections.deque(maxlen=8)


_waiting = _Waiting()


def _move_to_file(parameter: torch.Tensor, turns: int) -> bool:
    """False if it must be tried again."""
    if not file_backed.is_large(parameter) or file_backed.is_backed(parameter):
        return True
    if not parameter.untyped_storage().resizable():  # NumPy, for one, has that memory too.
        return True
    # Where torch cannot count a storage's users, each try costs a copy, so tries grow rarer.
    is_due = turns.bit_count() <= 1 or private.storage_use_count.find() is not None
    if not is_due or not ownership.may_be_sole_owner(parameter):
        return False
    with torch.inference_mode(parameter.is_inference()), torch.no_grad():
        copy = scratch_tensors.zeros_like(parameter, parameter.dtype).copy_(parameter)
        return ownership.assign_if_sole_owner(parameter, copy)


def move_to_file(parameter: torch.Tensor, is_urgent: bool = True) -> None:
    """If it is not urgent, or not yet possible, that happens at a later call."""
    earlier = [(shared.parameter(), shared.turns) for shared in _waiting.shared]
    _waiting.shared.clear()
    for each, turns in (*earlier, (parameter, 0)):
        if each is not None and not ((is_urgent or turns) and _move_to_file(each, turns)):
            _waiting.shared.append(_Shared(weakref.ref(each), turns + 1))


def _on_parameter(_module: torch.nn.Module, _name: str, parameter: torch.nn.Parameter) -> None:
    if state.options.spares_ram and not torch.compiler.is_compiling():
        move_to_file(parameter)


def _is_constructor(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_WRAPPERS):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "__init__" or not frame.f_code.co_argcount:
        return False
    return isinstance(frame.f_locals.get(frame.f_code.co_varnames[0]), torch.nn.Module)


def _make(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In a module's constructor, a large tensor starts in a file, instead of being copied there."""
    if (
        not state.options.spares_ram
        or torch.compiler.is_compiling()
        or not kwargs.keys() <= {"dtype", "device"}
        or str(kwargs.get("device") or "cpu") != "cpu"
        or may_have_mode()
        or not _is_constructor(sys._getframe(1))
    ):
        return original(*args, **kwargs)
    model = _EMPTY(*args, dtype=kwargs.get("dtype"), device="meta")
    if model.nbytes < file_backed.LARGE_BYTES or not _EMPTY(0).is_cpu:
        return original(*args, **kwargs)
    tensor = scratch_tensors.zeros(model.shape, model.dtype)
    return tensor if original.__name__ in ("empty", "zeros") else original(*args, out=tensor)


def install(edits: Edits) -> None:
    require(*file_backed.NEEDS, *ownership.NEEDS)
    for name in ("empty", "zeros", "ones", "rand", "randn"):
        edits.wrap(torch, name, _make)
    edits.on_undo(register_module_parameter_registration_hook(_on_parameter).remove)
