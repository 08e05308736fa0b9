"""CUDA's autocast and gradient scaler become the chosen device's, or else do nothing."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .. import state
from ..edits import Edits


def _has_autocast(device: torch.device) -> bool:
    """torch says yes for any private back end. One with kernels for it has named itself."""
    is_named = device.type not in ("cpu", "privateuseone")
    return is_named and torch.amp.autocast_mode.is_autocast_available(device.type)


def _construct(name: str, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """`name` is that of the argument that gives the type of device."""
    chosen = state.options.device
    if chosen is None or chosen.type == "cuda":
        return original(*args, **kwargs)
    call = _signature(original).bind(*args, **kwargs)
    kind = call.arguments.get(name, "cuda")
    if kind == "cuda" and _has_autocast(chosen):
        call.arguments[name] = chosen.type
    elif kind != "cpu" and kind in ("cuda", "dml", chosen.type) and not _has_autocast(chosen):
        call.arguments.update({name: "cuda", "enabled": False})
    return original(*call.args, **call.kwargs)


_signature = functools.cache(inspect.signature)


def install(edits: Edits) -> None:
    edits.wrap(torch.autocast, "__init__", functools.partial(_construct, "device_type"))
    edits.wrap(torch.GradScaler, "__init__", functools.partial(_construct, "device"))
