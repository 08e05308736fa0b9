"""Chooses which of a module's weights are streamed, and stands in for their loading."""

from collections import Counter

import torch

from ... import _native
from ..._base.errors import ArgumentError, tensor_label
from ..._base.settings import Settings
from ..._devices.route import Route
from ..._devices.routes import route_for
from ..._transfer.lazy import Lazy, guard_assignments
from ..._transfer.recipes import Recipe
from ..._transfer.tensors import is_plain
from ..filler import Wanted
from ..matching import entries_for
from ..saved_state import SavedState
from ..walk import named_tensors, state_tensors
from .plan import make_plan, spread
from .weights import Supply, Weight
from .window import Window

_LEAST_STREAMED_BYTES = 64 << 10  # Below this, a read's fixed cost is all of it.
_DEPTH = 3  # One weight in use, one ready, and one on its way.


class Choice:
    def __init__(
        self,
        module: torch.nn.Module,
        saved: SavedState,
        wanted: Wanted,
        settings: Settings,
        device_budget: int,
        cache_budget: int,
    ) -> None:
        route = wanted.route
        assert route is not None
        own = state_tensors(module)
        entries = entries_for(saved, own)
        tensors: dict[int, tuple[str, torch.Tensor]] = {}
        for name, tensor in named_tensors(module):
            tensors.setdefault(id(tensor), (name, tensor))
        entry_of = {id(own[name]): entry for name, entry in entries.items() if name in own}
        sizes = {
            key: tensor.numel() * _dtype(tensor, entry_of.get(key), wanted, route).itemsize
            for key, (_, tensor) in tensors.items()
            if not torch.nn.parameter.is_lazy(tensor)
        }
        fixed = _bound_to_their_memory(module, [tensor for _, tensor in tensors.values()])
        able = [
            key
            for key, size in sizes.items()
            if size >= _LEAST_STREAMED_BYTES
            and key not in fixed
            and _can_stream(tensors[key][1], entry_of.get(key))
        ]
        self.total_bytes = sum(sizes.values())
        fixed_bytes = self.total_bytes - sum(sizes[key] for key in able)
        largest = max(able, key=sizes.__getitem__, default=None)
        least_budget = fixed_bytes + (0 if largest is None else sizes[largest])
        if least_budget > device_budget:
            name, size = max(((tensors[key][0], sizes[key]) for key in sizes), key=lambda x: x[1])
            raise ArgumentError(
                f"{saved.checkpoint.name}: a device_budget of {device_budget:,} bytes is too "
                f"small: {tensor_label(name)} takes {size:,}, and those that cannot be streamed "
                f"take {fixed_bytes:,}; give at least {least_budget:,}"
            )
        able_sizes = [sizes[key] for key in able]
        depth = 1 if route.carry_over() is None else _DEPTH
        plan = make_plan(able_sizes, device_budget - fixed_bytes, depth)
        cached = spread(able_sizes, plan.streamed, cache_budget)
        self._is_cached = {able[at]: at in cached for at in plan.streamed}
        guard = saved.checkpoint.preserve() if plan.streamed else None
        self.supply = Supply(
            saved.checkpoint, route, settings, Window(route, plan.window_bytes), guard
        )
        self.weights: list[Weight] = []
        if plan.streamed:
            guard_assignments()

    def stand_in(
        self, tensor: torch.Tensor, entry: _native.TensorInfo, dtype: torch.dtype
    ) -> Lazy | None:
        """None for a tensor that is to be loaded."""
        if id(tensor) not in self._is_cached or not _can_stream(tensor, entry):
            return None
        twin = torch.empty(tensor.shape, dtype=dtype, device="meta")
        self.weights.append(
            Weight(self.supply, entry.name, twin, self._is_cached[id(tensor)], id(tensor))
        )
        return Lazy.of(Recipe(self.weights[-1], (), twin), self.supply.route.device)


def _dtype(
    tensor: torch.Tensor, entry: _native.TensorInfo | None, wanted: Wanted, route: Route
) -> torch.dtype:
    return tensor.dtype if entry is None else wanted.dtype_of(tensor, entry, route)


def _can_stream(tensor: torch.Tensor, entry: _native.TensorInfo | None) -> bool:
    """Vectors stay: batch norm writes to its running ones without saying so."""
    return (
        entry is not None
        and entry.shape == tensor.shape
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and is_plain(tensor)
        and tensor.dim() > 1
        and tensor.is_contiguous()
        and tensor.is_leaf
    )


def _bound_to_their_memory(module: torch.nn.Module, tensors: list[torch.Tensor]) -> set[int]:
    """The ids of those that share a storage, and of those that cuDNN wants in one."""
    plain = [t for t in tensors if is_plain(t) and not torch.nn.parameter.is_lazy(t)]
    storages = {id(t): t.untyped_storage() for t in plain if route_for(t.device).has_storage}
    users = Counter(storages.values())
    rnns = (each for each in module.modules() if isinstance(each, torch.nn.RNNBase))
    return {key for key, storage in storages.items() if users[storage] > 1} | {
        id(weight) for rnn in rnns for weight in rnn.parameters()
    }
