"""Finds out what an unknown device can do, by trying it on six values."""

import functools
from typing import NamedTuple

import torch

from .._base.strides import Geometry
from . import directml, streams
from .failures import DEVICE_ERRORS
from .memory import flat_view, on_storage


class Abilities(NamedTuple):
    has_views: bool  # A write through a view reaches the tensor.
    has_storage: bool = False
    has_streams: bool = False


@functools.cache
def probe(device: torch.device) -> Abilities:
    """Tries the operations, because a view that is a copy would lose data without an error.

    A failure of the first steps is the device's, not an answer, so it is raised and not cached.
    """
    values = torch.arange(6, dtype=torch.float32, device="cpu")
    base = torch.empty((2, 3), dtype=torch.float32, device=device)
    base.copy_(torch.zeros_like(values).view(2, 3))
    if not _has_views(base, values):
        return Abilities(has_views=False)
    if not _has_storage(base, values):
        return Abilities(has_views=True)
    return Abilities(has_views=True, has_storage=True, has_streams=streams.work_on(device))


def _has_views(base: torch.Tensor, values: torch.Tensor) -> bool:
    """Leaves the values in `base`, if it has."""
    try:
        flat_view(base, 0, 2).copy_(values[:2])
        flat_view(base, 2, 4).copy_(values[2:])
        view = ((2, 2), (1, 3), 1)
        return torch.equal(base.cpu().view(-1), values) and torch.equal(
            base.as_strided(*view).data.cpu(), values.as_strided(*view)
        )
    except DEVICE_ERRORS:
        return False


def _has_storage(base: torch.Tensor, values: torch.Tensor) -> bool:
    if directml.is_directml(base.device):
        return False
    try:
        storage = base.untyped_storage()
        if storage.device != base.device:
            return False
        view = on_storage(storage, torch.int32, Geometry(1, (2,), (2,)))
        return torch.equal(view.cpu(), values.view(torch.int32)[1:4:2])
    except DEVICE_ERRORS:
        return False
