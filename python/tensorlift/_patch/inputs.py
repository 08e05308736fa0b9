"""Makes a model's inputs follow it, for applications that move them only to a GPU named CUDA."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from .._compat import private
from .._compat.lookup import require
from . import state
from .edits import Edits


class _Calls(threading.local):
    is_inside = False


_calls = _Calls()


def _followed(module: torch.nn.Module, inputs: Any) -> Any:
    """If some inputs are on a device already, the others were left on the CPU on purpose."""
    first = next(module.parameters(), None)
    if first is None or first.is_cpu or first.is_meta:
        return inputs
    if state.options.budget is not None:
        state.options.budget.meet(module, first.device)
    tensors = [leaf for leaf in private.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    if not tensors or not all(tensor.is_cpu for tensor in tensors):
        return inputs
    return private.tree_map_only(torch.Tensor, lambda tensor: tensor.to(first.device), inputs)


def _call(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or _calls.is_inside:
        return original(module, *args, **kwargs)
    _calls.is_inside = True
    try:
        args, kwargs = _followed(module, (args, kwargs))
        return original(module, *args, **kwargs)
    finally:
        _calls.is_inside = False


def install(edits: Edits) -> None:
    require(private.tree_leaves, private.tree_map_only)
    edits.wrap_private(private.call_impl, _call)
