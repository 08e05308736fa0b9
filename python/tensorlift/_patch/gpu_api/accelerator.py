"""`torch.accelerator` and `torch.get_device_module`, which lead to the GPU that CUDA's names do."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from ..._devices import directml
from ..device_names import meant
from ..edits import Edits
from . import cuda, memory, randomness, streams
from .answers import Answer, always, install_answers, replace_class, shown_as_cuda

_CUDA = torch.device("cuda")  # The patch would turn it into the chosen device.
_torchs_accelerator = getattr(getattr(torch, "accelerator", None), "current_accelerator", None)

_ANSWERS: dict[str, Answer] = {
    "is_available": cuda.ANSWERS["is_available"],
    "device_count": cuda.ANSWERS["device_count"],
    "current_accelerator": lambda device, *_, **__: None if device.type == "cpu" else _CUDA,
    "current_device_index": always(0),
    "current_device_idx": always(0),
    "set_device_index": always(None),
    "set_device_idx": always(None),
    **memory.ANSWERS,
    **randomness.ANSWERS,
    **streams.ANSWERS,
}


def _hidden_from_torch() -> torch.device | None:
    """The chosen device, unless torch would find it: as the first of its accelerator's devices."""
    device = shown_as_cuda()
    if device is None or device.index or directml.is_directml(device) or not _torchs_accelerator:
        return device
    with contextlib.suppress(RuntimeError):  # torch 2.6 raises for none.
        if (found := _torchs_accelerator()) is not None and found.type == device.type:
            return None
    return device


def _select(original: type, /, device: Any) -> Any:
    """With None, `with device_index(...)` does nothing."""
    return original(None if _hidden_from_torch() else device)


def _device_module(original: Callable[..., Any], /, device: Any = None) -> Any:
    chosen = _hidden_from_torch()
    if chosen is None or (device is not None and torch.device(meant(device)).type != chosen.type):
        return original(device)
    return torch.cpu if chosen.type == "cpu" else torch.cuda


def install(edits: Edits) -> None:
    edits.wrap(torch, "get_device_module", _device_module)
    if (accelerator := getattr(torch, "accelerator", None)) is None:  # Before torch 2.6.
        return
    if hasattr(accelerator, "device_index"):
        replace_class(edits, accelerator, "device_index", _select)
    parts = (getattr(accelerator, name, accelerator) for name in ("memory", "random"))
    install_answers(edits, {accelerator, *parts}, _ANSWERS, _hidden_from_torch)
