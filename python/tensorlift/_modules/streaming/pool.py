"""One device budget for all the models that a program moves to a device, whenever it moves them."""

import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from ..._base.errors import tensor_label
from ..._base.interpreter import uninterrupted
from ..._base.settings import Settings
from ..._compat import private
from ..._devices.route import Route
from ..._transfer.lazy import Lazy, become
from ..._transfer.tensors import shares_storage
from ..swap import plain_mode
from .eligibility import bound_to_their_memory, can_stream, check_budget
from .plan import make_plan, spread
from .supply import Supply
from .weights import Weight, expect, weight_of


class Arrival(NamedTuple):
    """A tensor that is about to get new data on the device."""

    name: str
    tensor: torch.Tensor
    dtype: torch.dtype


class _Entry(NamedTuple):
    """Memory that counts against the budget."""

    name: str
    tensors: list[torch.Tensor]  # Several, if they are views of one streamed weight.
    size_bytes: int
    weight: Weight | None  # None unless it is streamed now.
    is_arriving: bool


class Pool:
    """One thread at a time may change its plan."""

    def __init__(
        self, route: Route, settings: Settings, device_budget: int, cache_budget: int
    ) -> None:
        self.supply = Supply(route, settings)
        self.supply.resize(device_budget)
        self._device_budget, self._cache_budget = device_budget, cache_budget
        self._settled: set[int | None] = set()  # The numbers of the weights in the latest plan.
        # Children too, since a program may keep only those. By id, as a module may define `==`.
        self._modules: weakref.WeakValueDictionary[int, torch.nn.Module] = (
            weakref.WeakValueDictionary()
        )

    def knows(self, module: torch.nn.Module) -> bool:
        return id(module) in self._modules

    def has_settled(self, module: torch.nn.Module) -> bool:
        weights = (weight_of(each, self.supply) for each in module.parameters())
        return self.knows(module) and all(w is None or w.number in self._settled for w in weights)

    def streams(self, tensor: torch.Tensor) -> bool:
        return weight_of(tensor, self.supply) is not None

    def make_room(self, module: torch.nn.Module, arrivals: Mapping[int, Arrival]) -> set[int]:
        """Streams tensors that are on the device, if it must. Gives which arrivals to stream."""
        with plain_mode():
            able, streamed = self._plan(module, arrivals)
            return {id(able[at].tensors[0]) for at in streamed if able[at].is_arriving}

    def settle(self, module: torch.nn.Module) -> None:
        """Makes room for the module as it is, and brings in those of its weights that then fit."""
        with plain_mode():
            able, streamed = self._plan(module, {})
            own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
            for at, entry in enumerate(able):
                if entry.weight and at not in streamed and id(entry.tensors[0]) in own:
                    _bring_in(entry.tensors)
            self._modules.update({id(each): each for each in module.modules()})
            self._take_stock(module)

    def _plan(
        self, module: torch.nn.Module, arrivals: Mapping[int, Arrival]
    ) -> tuple[list[_Entry], set[int]]:
        entries = self._entries(module, arrivals)
        bound = bound_to_their_memory(self._owners(module), [each.tensors[0] for each in entries])
        able: list[_Entry] = []
        fixed: list[_Entry] = []
        for entry in entries:
            key = id(entry.tensors[0])
            is_able = entry.weight or (
                key not in bound and self._can_leave(entry, arrivals.get(key))
            )
            (able if is_able else fixed).append(entry)
        named = ([(each.name, each.size_bytes) for each in part] for part in (able, fixed))
        check_budget(type(module).__name__, self._device_budget, *named)

        sizes, device = [each.size_bytes for each in able], self.supply.route.device
        room_bytes = self._device_budget - sum(each.size_bytes for each in fixed)
        present = {
            at
            for at, each in enumerate(able)
            if each.weight is None and each.tensors[0].device == device
        }
        streamed = set(make_plan(sizes, room_bytes, self.supply.depth, present).streamed)
        self.supply.resize(room_bytes - sum(sizes) + sum(sizes[at] for at in streamed))
        for at in sorted(streamed & present):
            (tensor,) = able[at].tensors
            twin = torch.empty_like(tensor, device="meta")
            lazy = Weight.of_copy(
                self.supply, tensor_label(able[at].name), tensor.detach(), twin
            ).as_tensor()
            with uninterrupted():
                become(tensor, lazy)
        return able, streamed

    def _can_leave(self, entry: _Entry, arrival: Arrival | None) -> bool:
        tensor = entry.tensors[0]
        if isinstance(tensor, Lazy):  # It may come from another GPU's pool.
            return tensor.recipe.cell.is_streamed
        if not can_stream(tensor, tensor.dtype if arrival is None else arrival.dtype):
            return False
        return tensor.device != self.supply.route.device or _is_alone(tensor, self.supply.route)

    def _owners(self, module: torch.nn.Module) -> list[torch.nn.Module]:
        return list({**self._modules, **{id(each): each for each in module.modules()}}.values())

    def _tensors(self, module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        paths = {id(each): path for path, each in module.named_modules()}
        for owner in self._owners(module):
            path = paths.get(id(owner), type(owner).__name__)
            for table in (private.parameters.of(owner), private.buffers.of(owner)):
                for name, tensor in list(table.items()):
                    if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
                        yield f"{path}.{name}" if path else name, tensor

    def _entries(self, module: torch.nn.Module, arrivals: Mapping[int, Arrival]) -> list[_Entry]:
        entries: dict[int, _Entry] = {}
        for name, tensor in self._tensors(module):
            weight, arrival = weight_of(tensor, self.supply), arrivals.get(id(tensor))
            key, size_bytes = id(tensor), tensor.numel() * (arrival or tensor).dtype.itemsize
            if arrival is None and isinstance(tensor, Lazy):
                key = id(cell := tensor.recipe.cell)
                if weight is not None:
                    size_bytes = max(cell.source.twin.nbytes, weight.size_bytes)
                elif cell.is_streamed:  # By `stream_weights`, within a budget of its own.
                    continue
            elif arrival is None and tensor.device != self.supply.route.device:
                continue
            entry = entries.setdefault(key, _Entry(name, [], size_bytes, weight, bool(arrival)))
            if all(tensor is not each for each in entry.tensors):
                entry.tensors.append(tensor)
        return list(entries.values())

    def _take_stock(self, module: torch.nn.Module) -> None:
        entries, supply = self._entries(module, {}), self.supply
        weights = [entry.weight for entry in entries if entry.weight is not None]
        sizes = [weight.size_bytes for weight in weights]
        cached = spread(sizes, range(len(sizes)), self._cache_budget)
        for at, weight in enumerate(weights):
            weight.stored.set_cached(at in cached)
        for tensor in (entry.tensors[0] for entry in entries if entry.weight):
            assert isinstance(tensor, Lazy)
            tensor.recipe.cell.spills = isinstance(tensor, torch.nn.Parameter)
        resident_bytes = sum(entry.size_bytes for entry in entries if entry.weight is None)
        supply.window.resize(self._device_budget - resident_bytes)
        expect(supply, weights)
        self._settled = {weight.number for weight in weights}
        tally = supply.tally  # It is read at the exit, when the models may be gone.
        if resident_bytes + sum(sizes) >= tally.resident_bytes + tally.streamed_bytes:
            tally.resident_bytes, tally.streamed_bytes = resident_bytes, sum(sizes)
            tally.cached_bytes = sum(sizes[at] for at in cached)


def _is_alone(tensor: torch.Tensor, route: Route) -> bool:
    """Whether no graph, view or script is known to need its memory, and to keep it anyway."""
    if private.tensor_use_count.of(tensor)() > 1 or private.view_base.of(tensor) is not None:
        return False
    return not route.has_storage or shares_storage(tensor) is not True


def _bring_in(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        assert isinstance(tensor, Lazy)
        tensor.recipe.cell.keep(warns=False)
        if private.tensor_use_count.of(tensor)() == 1:  # A graph would lose track of it.
            with uninterrupted():
                become(tensor, tensor.keep_data())
