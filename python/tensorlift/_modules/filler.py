"""Gives a module's tensors their values in batches, each of which is one run of the engine."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch

from .. import _native
from .._base.errors import ArgumentError, tensor_label
from .._base.interpreter import uninterrupted
from .._base.progress import ProgressMeter
from .._base.settings import Settings
from .._checkpoint.fill import copy_tensor, wrong_class
from .._compat.queries import is_dtensor
from .._devices.dtypes import is_cast_source
from .._devices.failures import TRANSFER_ERRORS, device_failure
from .._devices.route import Route
from .._devices.routes import route_for
from .._transfer.host_memory import InRam
from .._transfer.lazy import Lazy, become
from .._transfer.moves import to_device, to_host
from .._transfer.tensors import Replacements, is_plain, is_wrapper
from .device_map import DeviceMap
from .dtensor import MeshRanks
from .mismatch import wrong_shape
from .saved_state import SavedState, saved_bytes
from .sharing import SharedMemory, in_rounds
from .swap import plain_mode, replace_all
from .walk import named_tensors

# For a tensor, its entry and its dtype: what stands in for its values, or None to load them.
StandIn: TypeAlias = Callable[[torch.Tensor, _native.TensorInfo, torch.dtype], Lazy | None]


@dataclasses.dataclass(frozen=True)
class Wanted:
    """Where the module's tensors are to be, and as what."""

    route: Route | None  # None leaves each where it is.
    device_map: DeviceMap | None  # It wins over `route`.
    route_of_meta: Route
    dtype: torch.dtype | None
    stand_in: StandIn | None = None

    def given_route(self, tensor: torch.Tensor) -> Route | None:
        return (self.device_map and self.device_map.route_of(tensor)) or self.route

    def route_of(self, tensor: torch.Tensor) -> Route:
        given = self.given_route(tensor)
        return given or (self.route_of_meta if tensor.is_meta else route_for(tensor.device))

    def dtype_of(
        self, tensor: torch.Tensor, entry: _native.TensorInfo | None, route: Route
    ) -> torch.dtype:
        """`entry` is where its values lie in the file, if they do."""
        if self.dtype is None or not is_cast_source(tensor.dtype):
            return tensor.dtype
        if entry and entry.keeps_dtype and entry.dtype and entry.dtype.is_cast_source:
            return tensor.dtype if route.holds(tensor.dtype) else torch.float32
        return self.dtype


class Filler:
    def __init__(
        self,
        module: torch.nn.Module,
        saved: SavedState,
        ranks: MeshRanks,
        wanted: Wanted,
        settings: Settings,
        meter: ProgressMeter,
    ) -> None:
        self.wanted = wanted
        # By id, each tensor that has been given values, and its name in the file if they are there.
        self.filled: dict[int, tuple[torch.Tensor, str | None]] = {}
        self._module, self._saved, self.ranks = module, saved, ranks
        self._settings, self._meter = settings, meter
        self._queued: dict[int, tuple[torch.Tensor, _native.TensorInfo | torch.Tensor]] = {}
        self._has_flushed = False
        self._shared = SharedMemory(module)

    def queue(self, tensor: torch.Tensor, values: _native.TensorInfo | torch.Tensor) -> None:
        """The values are in the file, or at hand. Of several for one tensor, the last wins."""
        self._queued[id(tensor)] = tensor, values

    def expect(self, entries: Iterable[_native.TensorInfo]) -> None:
        """Tells the progress meter what is to come. Ranks count their own shares."""
        if self.ranks.device_type is None:
            self._meter.expect(sum(map(saved_bytes, entries)))

    def is_queued(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._queued

    def __bool__(self) -> bool:
        return bool(self._queued)

    def flush(self, is_last: bool = False) -> None:
        """Fills what is queued. A tensor that needs new memory gets it only if all goes well."""
        queued, self._queued = list(self._queued.values()), {}
        checkpoint, ranks, meter = self._saved.checkpoint, self.ranks, self._meter
        with plain_mode(), ranks.failing_together():
            pairs, destinations, copies = self._prepare(queued)
            is_moving = self.wanted.route is not None or self.wanted.device_map is not None
            if is_moving and (is_last or not self._has_flushed):
                pairs += self._move_the_rest({id(tensor) for tensor, _ in queued})
        unread = {id(tensor) for tensor, data in pairs if isinstance(data, Lazy)}
        sources = (source for tensor, source in queued if id(tensor) not in unread)
        self.expect(source for source in sources if not isinstance(source, torch.Tensor))
        targets = [tensor for _, tensor in destinations] + [tensor for tensor, _ in copies]
        with torch.inference_mode(any(each.is_inference() for each in targets)), torch.no_grad():
            for each in [destinations] if ranks.device_type else in_rounds(destinations):
                ranks.fill(checkpoint, each, self._settings, meter)
            with ranks.failing_together():
                for tensor, values in copies:
                    copy_tensor(checkpoint.name, tensor, values.expand_as(tensor), self._settings)
                if is_last:
                    meter.finish()
        with plain_mode(), uninterrupted():
            for tensor in targets:
                if not tensor.is_inference():
                    torch.autograd.graph.increment_version(tensor)
            self._commit(pairs)
            self._has_flushed = True
            for tensor, source in queued:
                name = None if isinstance(source, torch.Tensor) else source.name
                self.filled[id(tensor)] = tensor, name

    def _prepare(
        self, queued: list[tuple[torch.Tensor, _native.TensorInfo | torch.Tensor]]
    ) -> tuple[Replacements, list[tuple[str, torch.Tensor]], Replacements]:
        """The tensors that get new data; what the engine is to fill; and what torch is to."""
        plans = []
        for tensor, source in queued:  # A dtype that the device lacks is found before any is used.
            entry = None if isinstance(source, torch.Tensor) else source
            name = "a tensor" if entry is None else tensor_label(entry.name)
            label = f"{self._saved.checkpoint.name}: {name}"
            route = self.wanted.route_of(tensor)
            dtype = self.wanted.dtype_of(tensor, entry, route)
            route.check_dtype(dtype, functools.partial(str, label))
            plans.append((tensor, source, route, dtype, label))

        pairs: Replacements = []
        destinations, copies = [], []
        for tensor, source, route, dtype, label in plans:
            # A tensor without data becomes whatever the file has, as under `assign=True`.
            is_dense = (
                is_plain(source) if isinstance(source, torch.Tensor) else source.shape is not None
            )
            if not is_dtensor(tensor) and (
                not is_plain(tensor) or (tensor.is_meta and not is_dense)
            ):
                pairs.append((tensor, self._special(tensor, source, route, dtype, label)))
                continue
            stand_in = self.wanted.stand_in
            entry = None if isinstance(source, torch.Tensor) else source
            if stand_in and entry and (lazy := stand_in(tensor, entry, dtype)) is not None:
                pairs.append((tensor, lazy))
                continue
            target = tensor
            if (tensor.device, tensor.dtype) != (route.device, dtype):
                target = self._allocate(tensor, route, dtype, label)
                if target is not tensor:
                    pairs.append((tensor, target))
            if isinstance(source, torch.Tensor):
                copies.append((target, source))
            else:
                destinations.append((source.name, target))
        return pairs, destinations, copies

    def _allocate(
        self, like: torch.Tensor, route: Route, dtype: torch.dtype, label: str
    ) -> torch.Tensor:
        """Keeps an order such as channels-last, where the device can."""
        try:
            if is_dtensor(like):
                return self.ranks.allocate(like, dtype)
            if (view := self._shared.allocate(like, route, dtype)) is not None:
                return view
            if like.is_contiguous() or not route.has_storage:
                return torch.empty(like.shape, dtype=dtype, device=route.device)
            model = torch.empty_strided(like.shape, like.stride(), device="meta")
            strides = torch.empty_like(model).stride()
            return torch.empty_strided(like.shape, strides, dtype=dtype, device=route.device)
        except TRANSFER_ERRORS as error:
            raise device_failure(label, route.device, error) from error

    def _special(
        self,
        tensor: torch.Tensor,
        source: _native.TensorInfo | torch.Tensor,
        route: Route,
        dtype: torch.dtype,
        label: str,
    ) -> torch.Tensor:
        """New data for a tensor that is sparse, quantized or a wrapper."""
        value = source if isinstance(source, torch.Tensor) else self._saved.read([source.name])[0]
        if value.shape != tensor.shape:
            raise ArgumentError(wrong_shape(label, value.shape, tensor.shape))
        if is_wrapper(tensor) and type(value) is not type(tensor):
            raise wrong_class(label, value, tensor)
        value = value.detach()
        if is_wrapper(value):
            return _moved_wrapper(label, value, route)
        if not value.is_quantized:  # A copy, as the values may be a hook's, or in a temporary file.
            value = value.to(dtype, copy=True)
        return to_device([(label, value)], route, None, self._settings, ProgressMeter())[0][1]

    def _move_the_rest(self, queued: set[int]) -> Replacements:
        by_route: dict[Route, dict[int, tuple[str, torch.Tensor]]] = {}
        for name, tensor in named_tensors(self._module):
            stays = tensor.is_meta or is_dtensor(tensor) or torch.nn.parameter.is_lazy(tensor)
            route = None if stays or id(tensor) in queued else self.wanted.given_route(tensor)
            if route is not None and tensor.device != route.device:
                by_route.setdefault(route, {})[id(tensor)] = name, tensor
        return [pair for route, rest in by_route.items() for pair in self._move(route, rest)]

    def _move(self, route: Route, rest: dict[int, tuple[str, torch.Tensor]]) -> Replacements:
        wrappers = [rest.pop(key) for key, (_, tensor) in list(rest.items()) if is_wrapper(tensor)]
        settings, meter = self._settings, ProgressMeter()
        elsewhere = [item for item in rest.values() if not item[1].is_cpu]
        on_host = {
            id(tensor): copy for tensor, copy in to_host(elsewhere, InRam(), settings, meter)
        }
        staged = [(name, on_host.get(key, tensor)) for key, (name, tensor) in rest.items()]
        moved = {
            id(tensor): data for tensor, data in to_device(staged, route, None, settings, meter)
        }
        return [
            *((tensor, moved[id(on_host.get(key, tensor))]) for key, (_, tensor) in rest.items()),
            *((t, _moved_wrapper(tensor_label(name), t.detach(), route)) for name, t in wrappers),
        ]

    def _commit(self, pairs: Replacements) -> None:
        lazy = [pair for pair in pairs if isinstance(pair[1], Lazy)]
        pairs = [pair for pair in pairs if not isinstance(pair[1], Lazy)]
        sharded = [pair for pair in pairs if is_dtensor(pair[0])]
        wrappers = [
            pair for pair in pairs if not is_dtensor(pair[0]) and any(map(is_wrapper, pair))
        ]
        replace_all([pair for pair in pairs if not any(map(is_wrapper, pair))])
        for tensor, data in wrappers:  # Python holds their inner tensors, so all of it is swapped.
            if isinstance(tensor, torch.nn.Parameter):
                data = torch.nn.Parameter(data, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, data)
        for tensor, data in lazy:
            become(tensor, data)
        self.ranks.adopt(self._module, sharded)


def _moved_wrapper(label: str, tensor: torch.Tensor, route: Route) -> torch.Tensor:
    """Only its own class knows how."""
    try:
        return tensor.clone() if tensor.device == route.device else tensor.to(route.device)
    except TRANSFER_ERRORS as error:
        raise device_failure(label, route.device, error) from error
