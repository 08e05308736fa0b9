"""A module's tensors that are different objects over the same memory, such as `w` and `w.t()`."""

from collections import Counter

import torch

from .._base.strides import Geometry
from .._devices.memory import on_storage
from .._devices.route import Route
from .._devices.routes import HOST, route_for
from .._transfer.tensors import is_plain
from .walk import named_tensors

_Named = list[tuple[str, torch.Tensor]]


class SharedMemory:
    """Gives tensors that share a storage on `meta` one real storage, in the same places."""

    def __init__(self, module: torch.nn.Module) -> None:
        tensors = {id(t): t for _, t in named_tensors(module) if t.is_meta and _has_memory(t)}
        # torch keeps one Python object for each storage.
        users = Counter(tensor.untyped_storage() for tensor in tensors.values())
        self._shared = {storage for storage, count in users.items() if count > 1}
        self._made: dict[tuple[object, ...], torch.UntypedStorage] = {}

    def allocate(self, like: torch.Tensor, route: Route, dtype: torch.dtype) -> torch.Tensor | None:
        """None for a tensor that shares nothing, and where the device has no storages."""
        if not (self._shared and like.is_meta and route.has_storage):
            return None
        if (old := like.untyped_storage()) not in self._shared:
            return None
        key = old, like.dtype, dtype, route.device
        if key not in self._made:  # Zeros, since the file may fill only some of it.
            size = old.nbytes() // like.itemsize
            self._made[key] = torch.zeros(size, dtype=dtype, device=route.device).untyped_storage()
        return on_storage(self._made[key], dtype, HOST.geometry(like))


def in_rounds(named: _Named) -> list[_Named]:
    """Splits destinations so that none in a round overlap. Those that do keep their order."""
    storages = [
        tensor.untyped_storage()
        if _has_memory(tensor) and route_for(tensor.device).has_storage
        else None
        for _, tensor in named
    ]
    users = Counter(storages)
    spans = sorted(
        (id(storage), *_span(HOST.geometry(tensor), tensor.itemsize), position)
        for position, ((_, tensor), storage) in enumerate(zip(named, storages, strict=True))
        if storage is not None and users[storage] > 1 and tensor.numel()
    )
    clusters: list[list[int]] = []
    reach = (0, 0)
    for storage_id, start, end, position in spans:
        if (storage_id, start) >= reach:
            clusters.append([])
        clusters[-1].append(position)
        reach = max(reach, (storage_id, end))
    turns = {position: turn for each in clusters for turn, position in enumerate(sorted(each))}
    rounds: list[_Named] = [[] for _ in range(max(turns.values(), default=0) + 1)]
    for position, item in enumerate(named):
        rounds[turns.get(position, 0)].append(item)
    return rounds


def _has_memory(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not torch.nn.parameter.is_lazy(tensor)


def _span(geometry: Geometry, itemsize: int) -> tuple[int, int]:
    offset, shape, strides = geometry
    last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return offset * itemsize, (last + 1) * itemsize
