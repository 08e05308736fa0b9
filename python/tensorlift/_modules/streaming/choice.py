"""Chooses which of a module's weights stay in its file, and stands in for their loading."""

import torch

from ... import _native
from ..._base.errors import tensor_label
from ..._base.settings import Settings
from ..._devices.route import Route
from ..._transfer.lazy import Lazy
from ..filler import Wanted
from ..matching import entries_for
from ..saved_state import SavedState
from ..walk import named_tensors, state_tensors
from .eligibility import bound_to_their_memory, can_stream, check_budget
from .plan import make_plan, spread
from .stored import Origin, Stored
from .supply import Supply
from .weights import Weight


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
        entry_of = {id(own[name]): entry for name, entry in entries.items() if name in own}
        tensors: dict[int, tuple[str, torch.Tensor]] = {}
        for name, tensor in named_tensors(module):
            if not torch.nn.parameter.is_lazy(tensor):
                tensors.setdefault(id(tensor), (name, tensor))
        bound = bound_to_their_memory(module.modules(), [tensor for _, tensor in tensors.values()])
        able: dict[int, tuple[str, int]] = {}
        fixed = []
        for key, (name, tensor) in tensors.items():
            dtype = _dtype(tensor, entry_of.get(key), wanted, route)
            if key not in bound and _can_stream(tensor, entry_of.get(key), dtype):
                able[key] = name, tensor.numel() * dtype.itemsize
            else:
                fixed.append((name, tensor.numel() * dtype.itemsize))
        self.supply = Supply(route, settings)
        subject = saved.checkpoint.name
        self._is_cached = divide(subject, self.supply, able, fixed, device_budget, cache_budget)
        guard = saved.checkpoint.preserve() if self._is_cached else None
        self.origin = Origin(saved.checkpoint, guard=guard)
        self.numbers: dict[int, int | None] = {}  # Of the weights, by the ids of their tensors.

    def stand_in(
        self, tensor: torch.Tensor, entry: _native.TensorInfo, dtype: torch.dtype
    ) -> Lazy | None:
        """None for a tensor that is to be loaded."""
        if id(tensor) not in self._is_cached or not _can_stream(tensor, entry, dtype):
            return None
        twin = torch.empty(tensor.shape, dtype=dtype, device="meta")
        weight = weight_in_file(self.supply, self.origin, entry, twin)
        weight.stored.set_cached(self._is_cached[id(tensor)])
        self.numbers[id(tensor)] = weight.number
        lazy = weight.as_tensor()
        lazy.recipe.cell.spills = isinstance(tensor, torch.nn.Parameter)
        return lazy


def divide(
    subject: str,
    supply: Supply,
    able: dict[int, tuple[str, int]],
    fixed: list[tuple[str, int]],
    device_budget: int,
    cache_budget: int,
) -> dict[int, bool]:
    """Takes names and sizes. Gives the keys of those to stream, and whether to cache each."""
    check_budget(subject, device_budget, list(able.values()), fixed)
    keys, sizes = list(able), [size for _, size in able.values()]
    plan = make_plan(sizes, device_budget - sum(size for _, size in fixed), supply.depth)
    supply.resize(plan.window_bytes)
    cached = spread(sizes, plan.streamed, cache_budget)
    return {keys[at]: at in cached for at in plan.streamed}


def weight_in_file(
    supply: Supply, origin: Origin, entry: _native.TensorInfo, twin: torch.Tensor
) -> Weight:
    label = f"{origin.checkpoint.name}: {tensor_label(entry.name)}"
    stored = Stored(supply, origin, entry.name, twin, label)
    stored.file_offset = entry.storage_offset or 0
    return Weight(stored)


def _dtype(
    tensor: torch.Tensor, entry: _native.TensorInfo | None, wanted: Wanted, route: Route
) -> torch.dtype:
    return tensor.dtype if entry is None else wanted.dtype_of(tensor, entry, route)


def _can_stream(tensor: torch.Tensor, entry: _native.TensorInfo | None, dtype: torch.dtype) -> bool:
    return entry is not None and entry.shape == tensor.shape and can_stream(tensor, dtype)
