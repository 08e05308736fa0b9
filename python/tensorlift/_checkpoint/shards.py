"""Divides a state dict among the shards of a save."""

from collections.abc import Mapping
from typing import Any

import torch

from .._base.errors import ArgumentError
from .._compat import private
from .._devices.routes import route_for
from .._transfer.tensors import is_plain


def size_of(tensors: Mapping[str, torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors.values())


def split(tensors: Any, most_bytes: int, keeps_sharing: bool) -> list[dict[str, torch.Tensor]]:
    """A larger tensor gets a shard to itself. With `keeps_sharing`, a storage lies in one shard."""
    if not isinstance(tensors, Mapping):
        raise ArgumentError(f"shards hold a dict of tensors, not a {type(tensors).__name__}")
    shards: list[dict[str, torch.Tensor]] = [{}]
    homes: dict[object, dict[str, torch.Tensor]] = {}
    used_bytes = 0
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise ArgumentError(f"shards hold tensors under strings, and {name!r} is not one")
        key: object = name
        size_bytes = size_of({name: tensor})
        if keeps_sharing and is_plain(tensor) and route_for(tensor.device).has_storage:
            storage = tensor.untyped_storage()
            key, size_bytes = private.storage_id.of(storage), storage.nbytes()
        if key not in homes:
            if shards[-1] and used_bytes + size_bytes > most_bytes:
                shards.append({})
                used_bytes = 0
            homes[key] = shards[-1]
            used_bytes += size_bytes
        homes[key][name] = tensor
    return shards
