"""Tensors over memory that already exists."""

from collections.abc import Sequence
from typing import Any

import torch

from .._base.scratch import lay_end_to_end, mapped_scratch, reserved_scratch
from .._base.strides import Geometry


def flat_view(base: torch.Tensor, start: int, count: int) -> torch.Tensor:
    """Part of a packed tensor, by the one operation that devices without storage must support."""
    return base.as_strided((count,), (1,), int(base.storage_offset()) + start)


def on_storage(
    storage: torch.UntypedStorage, dtype: torch.dtype, geometry: Geometry
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)


def on_whole_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return on_storage(storage, dtype, Geometry(0, (storage.nbytes() // dtype.itemsize,), (1,)))


def on_buffer(memory: Any, offset: int, dtype: torch.dtype, size_bytes: int) -> torch.Tensor:
    """A flat CPU tensor over those bytes of an object with the buffer protocol."""
    if count := size_bytes // dtype.itemsize:
        return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
    return torch.empty(1 if size_bytes else 0, dtype=dtype, device="cpu")


def like_on_buffer(like: torch.Tensor, memory: Any, offset: int) -> torch.Tensor:
    """The same, contiguous, with the shape and dtype of `like`."""
    return on_buffer(memory, offset, like.dtype, like.nbytes).view(like.shape)


def scratch_like(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A contiguous CPU tensor like each, in a temporary file, which the kernel can reclaim."""
    if not tensors:
        return []
    *offsets, total = lay_end_to_end(tensor.nbytes for tensor in tensors)
    memory = mapped_scratch(total)
    return [like_on_buffer(each, memory, at) for each, at in zip(tensors, offsets, strict=True)]


def lasting_scratch_like(tensor: torch.Tensor) -> torch.Tensor:
    """One such, with the strides of a dense `tensor`. A process can hold thousands of these."""
    memory = reserved_scratch(max(tensor.nbytes, 1)).memory()
    flat = on_buffer(memory, 0, tensor.dtype, tensor.nbytes)
    return on_storage(
        flat.untyped_storage(), flat.dtype, Geometry(0, tensor.shape, tensor.stride())
    )
