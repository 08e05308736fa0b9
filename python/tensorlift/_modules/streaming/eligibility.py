"""Which tensors can be streamed, and the least budget that a model runs in."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from ..._base.errors import ArgumentError, tensor_label
from ..._devices.routes import route_for
from ..._transfer.tensors import is_plain

LEAST_STREAMED_BYTES = 64 << 10  # Below this, a read's fixed cost is all of it.


def can_stream(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Vectors stay: batch norm writes to its running ones without saying so."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and is_plain(tensor)
        and tensor.dim() > 1
        and tensor.numel() * dtype.itemsize >= LEAST_STREAMED_BYTES
        and tensor.is_contiguous()
        and tensor.is_leaf
    )


def bound_to_their_memory(
    modules: Iterable[torch.nn.Module], tensors: Iterable[torch.Tensor]
) -> set[int]:
    """The ids of those that share a storage, that cuDNN wants in one, or that a script holds."""
    plain = [t for t in tensors if is_plain(t) and not torch.nn.parameter.is_lazy(t)]
    storages = {id(t): t.untyped_storage() for t in plain if route_for(t.device).has_storage}
    users = Counter(storages.values())
    owners = (m for m in modules if isinstance(m, torch.nn.RNNBase | torch.jit.ScriptModule))
    return {key for key, storage in storages.items() if users[storage] > 1} | {
        id(tensor) for owner in owners for tensor in (*owner.parameters(), *owner.buffers())
    }


def check_budget(
    subject: str, budget: int, able: Sequence[tuple[str, int]], fixed: Sequence[tuple[str, int]]
) -> None:
    """Takes the names and sizes of the tensors that can be streamed, and of the others."""
    fixed_bytes = sum(size for _, size in fixed)
    least = fixed_bytes + max((size for _, size in able), default=0)
    if least > budget:
        name, size = max([*able, *fixed], key=lambda item: item[1])
        raise ArgumentError(
            f"{subject}: a device_budget of {budget:,} bytes is too small: {tensor_label(name)} "
            f"takes {size:,}, and those that cannot be streamed take {fixed_bytes:,}; give at "
            f"least {least:,}"
        )
