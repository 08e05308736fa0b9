"""Lets torch.onnx.export trace a model on a device whose tensors have no storage.

The tracer makes a constant of each tensor that is not in the model's state_dict, and a constant
must have a storage. So such tensors enter the trace on the CPU, and move within it.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._compat import private
from .._compat.lookup import require
from .edits import Edits


def _constants(model: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """The dict and the key of each tensor that the tracer would refuse."""
    for module in model.modules():
        buffers = private.buffers.of(module)
        unsaved = [(buffers, name) for name in private.unsaved_buffers.of(module)]
        for holder, name in (*unsaved, *((vars(module), name) for name in vars(module))):
            value = holder.get(name)
            if isinstance(value, torch.Tensor) and not (value.is_cpu or private.has_storage(value)):
                yield holder, name


def _trace(original: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(model, torch.nn.Module):
        return original(model, *args, **kwargs)
    held = [(holder, name, holder[name]) for holder, name in _constants(model)]
    copies = [tensor.detach().cpu() for _, _, tensor in held]

    def move_within_trace(*_: Any) -> None:
        for (holder, name, tensor), copy in zip(held, copies, strict=True):
            holder[name] = copy.to(tensor.device)

    with model.register_forward_pre_hook(move_within_trace):
        try:
            return original(model, *args, **kwargs)
        finally:
            for holder, name, tensor in held:
                holder[name] = tensor


def install(edits: Edits) -> None:
    if private.trace_graph.find():  # Newer releases of torch export without tracing.
        require(private.has_storage)
        edits.wrap_private(private.trace_graph, _trace)
