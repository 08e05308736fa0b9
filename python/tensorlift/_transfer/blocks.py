"""The blocks of one load: their routes allocate them, and the engine fills them."""

import copy
import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from .. import _native
from .._base.errors import UnsupportedError
from .._base.interpreter import collector_paused
from .._base.overflow import warn_of_overflow
from .._base.progress import ProgressMeter
from .._base.settings import Settings
from .._devices.dtypes import ALLOCATED_DTYPES, TORCH_DTYPES
from .._devices.memory import on_whole_storage
from .._devices.route import Allocation, Buffers, Route, labels_at
from .._devices.routes import LENT


class Blocks:
    """Blocks are known by their numbers. Each has a route and, once it is loaded, a base."""

    def __init__(
        self,
        name: str,
        request: _native.Request,
        routes: Sequence[Route],
        settings: Settings,
        meter: ProgressMeter,
        *,
        casts_all: bool = False,
    ) -> None:
        """`routes` has one for each destination that `request.place` named.

        A cast in the settings is that of `dtype=`. With `casts_all` it is that of `Tensor.to`,
        which spares no tensor, and leaves it to the caller to ask `request` what overflowed.
        """
        self.name = name
        self.request = request
        self.settings = settings
        self.keeps_sparse_on_cpu = not all(route.holds_sparse for route in routes)
        self._meter = meter
        self._casts_all = casts_all
        self._specs = self._lay_out(routes, [])
        if settings.cast is not None:
            kept = {spec.dtype for spec in set(self._specs) if spec.dtype.is_cast_source}
            kept.discard(settings.cast)
            if not all(_holds(route, dtype) for route in routes for dtype in kept):
                self._specs = self._lay_out(routes, kept)
        self._routes = list(map(routes.__getitem__, request.block_destinations()))
        self._bases: list[Any] = [None] * len(self._specs)
        self._finished: list[torch.Tensor | None] = [None] * len(self._specs)
        meter.expect(request.file_bytes())

    def __len__(self) -> int:
        return len(self._specs)

    def label(self, block: int) -> str:
        return f"{self.name}: {self.request.describe(block)}"

    def spec(self, block: int) -> _native.BlockSpec:
        return self._specs[block]

    def dtype(self, block: int) -> torch.dtype:
        dtype: torch.dtype = ALLOCATED_DTYPES[self._specs[block].dtype]
        return dtype

    def route(self, block: int) -> Route:
        return self._routes[block]

    def base(self, block: int) -> torch.Tensor:
        base: torch.Tensor = self._bases[block]
        return base

    def is_finished(self, block: int) -> bool:
        """Whether the base already has the shape and strides of the block's only tensor."""
        return self._finished[block] is not None

    def block_of(self, base: object) -> int | None:
        return next((block for block, each in enumerate(self._bases) if each is base), None)

    def bytes_by_device(self) -> Counter[torch.device]:
        sizes: Counter[torch.device] = Counter()
        for route, blocks in self._by_route(range(len(self))):
            sizes[route.device] += sum(self._specs[block].size_bytes for block in blocks)
        return sizes

    def load(self, blocks: Iterable[int], by: Route | None = None) -> None:
        """Brings the blocks to their devices; or to that of `by`, which becomes their route."""
        if by is not None:
            for block in (blocks := list(blocks)):
                self._routes[block] = by
        groups = self._by_route(blocks)
        for route, group in groups:
            self._check_dtypes(route, group)
        # Loops, because a traceback would keep a comprehension's function, and `self` with it.
        unmapped, allocated = [], []
        for route, group in groups:
            if rest := self._map(route, group):
                unmapped.append((route, rest))
        with collector_paused():
            for route, group in unmapped:
                allocated.append((group, self._allocate(route, group)))
        self._fill(allocated)
        for group, allocation in allocated:
            self._routes[group[0]].finish(allocation)

    def load_into(self, tensors: dict[int, torch.Tensor]) -> None:
        """Fills tensors that exist. They are on one device, and laid out as their blocks are."""
        if tensors:
            self._fill([(list(tensors), Allocation(list(tensors.values())))])

    def reroute(self, block: int, route: Route, storage: torch.UntypedStorage | None) -> None:
        """Sends a loaded block elsewhere: to a storage with its bytes, or to be loaded again."""
        self._routes[block] = route
        if storage is None or storage is not self._bases[block].untyped_storage():
            base = None if storage is None else on_whole_storage(storage, self.dtype(block))
            self._bases[block], self._finished[block] = base, None

    def bases_on_cpu(self) -> list[torch.Tensor]:
        """Each base, or a lazy, unverified mapping of the same bytes if it is not on the CPU."""
        twin = copy.copy(self)
        twin._routes, twin._bases = list(self._routes), list(self._bases)
        twin._finished, twin._meter = list(self._finished), ProgressMeter()
        twin.settings = dataclasses.replace(self.settings, verify=False)
        twin.load((block for block, base in enumerate(self._bases) if not base.is_cpu), by=LENT)
        return twin._bases

    def build(self, builder: object) -> list[Any]:
        """The selected objects. Finished bases become tensors with no call of the builder."""
        return self.request.build(builder, self._finished)

    def find_different(self, blocks: list[int], buffers: Buffers) -> list[int]:
        """The blocks whose bytes differ from those in the buffers."""
        batch = _native.Batch(blocks, buffers.device, buffers.handles)
        settings = self.settings
        different = self.request.find_different(
            batch, settings.host_budget, settings.verify, self._meter
        )
        self._meter.count(sum(self._specs[block].file_bytes for block in blocks))
        return different

    def check_bare_storages(self) -> None:
        for block in self.request.bare_blocks():
            if not self._routes[block].has_storage:
                raise UnsupportedError(
                    f"{self.label(block)}: the file holds a bare storage, and "
                    f"{self._routes[block].device} has no storages; load it to the CPU"
                )

    def _lay_out(
        self, routes: Sequence[Route], kept: Collection[_native.DType]
    ) -> list[_native.BlockSpec]:
        """`kept` are dtypes that the cast leaves alone, and that a device may lack."""
        traits = [
            _native.DeviceTraits(
                route.has_storage,
                route.holds_sparse,
                [dtype for dtype in kept if not _holds(route, dtype)],
            )
            for route in routes
        ]
        settings = self.settings
        with collector_paused():
            return self.request.lay_out(settings.cast, settings.unshared, traits, self._casts_all)

    def _by_route(self, blocks: Iterable[int]) -> list[tuple[Route, list[int]]]:
        groups: dict[Route, list[int]] = {}
        for route, run in itertools.groupby(blocks, self._routes.__getitem__):
            groups.setdefault(route, []).extend(run)
        return list(groups.items())

    def _distinct_specs(self, blocks: list[int]) -> Iterable[_native.BlockSpec]:
        return dict.fromkeys(map(self._specs.__getitem__, blocks))

    def _check_dtypes(self, route: Route, blocks: list[int]) -> None:
        for dtype in dict.fromkeys(spec.dtype for spec in self._distinct_specs(blocks)):
            if TORCH_DTYPES[dtype] is None:
                message = f"torch {torch.__version__} has no {dtype.name}"
            elif not route.holds(TORCH_DTYPES[dtype]):
                message = f"{route.device} cannot hold {dtype.name}"
            else:
                continue
            block = next(block for block in blocks if self._specs[block].dtype is dtype)
            remedy = (
                "pass dtype=torch.float16 or torch.float32 to cast it on the way"
                if dtype.is_cast_source
                else "leave it out with keys=, or put it on the CPU with device_map="
            )
            raise UnsupportedError(f"{self.label(block)}: {message}; {remedy}")

    def _map(self, route: Route, blocks: list[int]) -> list[int]:
        """Returns the blocks that are not mapped."""
        wanted = {spec for spec in self._distinct_specs(blocks) if route.maps(spec.size_bytes)}
        if not wanted:
            return blocks
        specs = {block: self._specs[block] for block in blocks if self._specs[block] in wanted}
        mapped = route.map(self.request, specs)
        for block, base in mapped.items():
            self._bases[block], self._finished[block] = base, None
        if mapped and self.settings.verify and route.verifies_mapped:
            self._run([_native.Batch(list(mapped), None, [])])
        return [block for block in blocks if block not in mapped]

    def _allocate(self, route: Route, blocks: list[int]) -> Allocation:
        specs = list(map(self._specs.__getitem__, blocks))
        allocation = route.allocate(specs, labels_at(self.label, blocks))
        bases, finished = self._bases, self._finished
        for block, base, same in itertools.zip_longest(
            blocks, allocation.bases, allocation.finished
        ):
            bases[block], finished[block] = base, same
        return allocation

    def _fill(self, allocated: list[tuple[list[int], Allocation]]) -> None:
        batches = []
        for blocks, allocation in allocated:
            route = self._routes[blocks[0]]
            if route.has_data:
                buffers = route.write(allocation, labels_at(self.label, blocks))
                batches.append(_native.Batch(blocks, buffers.device, buffers.handles))
        self._run(batches)

    def _run(self, batches: list[_native.Batch]) -> None:
        settings, meter = self.settings, self._meter
        meter.count(self.request.fill(batches, settings.host_budget, settings.verify, meter))
        if settings.cast is not None and not self._casts_all:
            warn_of_overflow(self.name, self.request.take_overflowed(), settings.cast)


def _holds(route: Route, dtype: _native.DType) -> bool:
    return TORCH_DTYPES[dtype] is not None and route.holds(TORCH_DTYPES[dtype])
