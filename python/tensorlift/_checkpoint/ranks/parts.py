"""Which part of a DTensor a rank has."""

from typing import Any

import torch

from ..._base.errors import UnsupportedError
from ..._compat import private


def own_part(tensor: Any, label: str) -> tuple[slice, ...]:
    """This rank's part, as torch's own placements cut it, outermost mesh dimension first."""
    coordinate = tensor.device_mesh.get_coordinate()
    kept = [torch.arange(size, device="cpu") for size in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        if hasattr(placement, "dim"):
            along = placement.dim % tensor.ndim
            line = kept[along].view([-1 if at == along else 1 for at in range(tensor.ndim)])
            shards, _ = private.split_tensor.of(placement)(
                line, tensor.device_mesh.size(axis), with_padding=False
            )
            kept[along] = shards[coordinate[axis]].reshape(-1)
        elif not placement.is_replicate():
            raise UnsupportedError(
                f"{label} is {placement!r}, which no file's values can stand for"
            )
    is_box = all(bool((indices.diff() == 1).all()) for indices in kept)
    if not is_box or tuple(map(len, kept)) != private.local_tensor.of(tensor).shape:
        raise UnsupportedError(f"{label}: {tensor.placements} gives a rank no single block of it")
    return tuple(slice(int(each[0]), int(each[-1]) + 1) if len(each) else slice(0) for each in kept)
