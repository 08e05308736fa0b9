"""Kinds of tensor, and torch's own copy between two, in bounded RAM."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

from .._compat import private
from .._compat.lookup import require
from .._devices import directml
from .._devices.routes import route_for

NamedTensors: TypeAlias = Sequence[tuple[str, torch.Tensor]]
Replacements: TypeAlias = list[tuple[torch.Tensor, torch.Tensor]]  # A tensor, and its new data.


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are just the elements in its memory."""
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not special and not is_wrapper(tensor)


def is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def shares_storage(tensor: torch.Tensor) -> bool | None:
    """Whether anything else uses its storage. None on torch-directml's torch, which cannot say."""
    count = private.storage_use_count.find()
    if count is None:
        return None
    storage, unshared = tensor.untyped_storage(), torch.empty(0, device="cpu")
    alone = unshared.untyped_storage()
    return bool(count(private.storage_id.of(storage)) != count(private.storage_id.of(alone)))


def swap_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """As `tensor.data = data`, between any kinds of tensor. Returns one with the old data."""
    require(private.backward_hooks, private.post_accumulate_hooks)  # While nothing has changed.
    trainable = tensor.requires_grad and tensor.is_leaf
    fresh = data.detach().requires_grad_(trainable)
    private.swap_tensor_impl(tensor, fresh)
    # Python keeps the hooks, but it is the C++ side that must be told to call them.
    for name in (private.backward_hooks, private.post_accumulate_hooks):
        if trainable and (hooks := name.of(tensor)) is not None:
            name.set(tensor, hooks)
    return fresh


def copy_in_pieces(to: torch.Tensor, source: torch.Tensor, host_budget: int) -> None:
    """torch converts strides and dtypes through temporaries as large as what it is given."""
    widest = 16
    if to.numel() * widest <= host_budget // 2:
        # The side that is on the CPU may be a file mapping.
        if to.is_cpu:
            to.copy_(source.cpu() if route_for(source.device).is_slow_with_mappings else source)
        else:
            to.copy_(source.to(to.dtype, copy=route_for(to.device).is_slow_with_mappings))
            directml.note_upload(to, has_views=route_for(to.device).copies_pieces)
        return
    axis = next(axis for axis, size in enumerate(to.shape) if size > 1)
    half = to.shape[axis] // 2
    for start, length in ((0, half), (half, to.shape[axis] - half)):
        copy_in_pieces(
            to.narrow(axis, start, length), source.narrow(axis, start, length), host_budget
        )
