"""Lets multiprocessing hand a model to a child from a device that cannot share its memory.

The child gets a copy on the same device, and the patch with it: it goes on with the parent's work,
under the parent's names for devices. Children that get no such tensor, like a DataLoader's, do not.
"""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing import reductions

from .._devices import directml
from . import state
from .edits import Edits


def _arrive(
    patch: Callable[[str], object],
    values: bytes,
    name: str,
    requires_grad: bool,
    is_parameter: bool,
) -> Any:
    if state.options is state.DEFAULTS:
        patch(name)
    tensor = pickle.loads(values).to(name).requires_grad_(requires_grad)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor


def _reduce(
    patch: Callable[[str], object], original: Callable[..., Any], /, tensor: torch.Tensor
) -> Any:
    device = tensor.device
    if device.type in ("cpu", "cuda", "meta") or not tensor.is_leaf:
        return original(tensor)
    name = f"dml:{device.index}" if directml.is_directml(device) else str(device)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    # Not in shared memory, which would close with this temporary before the child had opened it.
    values = pickle.dumps(tensor.detach().cpu())
    return _arrive, (patch, values, name, tensor.requires_grad, is_parameter)


def install(edits: Edits, patch: Callable[[str], object]) -> None:
    edits.reroute(reductions.reduce_tensor, functools.partial(_reduce, patch))
