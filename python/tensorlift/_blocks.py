"""Has torch allocate a load's blocks, and the engine fill them."""

import contextlib
import copy
import dataclasses
import functools
import gc
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from . import _native, _streams
from ._devices import CPU
from ._errors import DeviceError, Error, UnsupportedError
from ._progress import Meter
from ._scratch import lay_end_to_end, mapped_scratch
from ._settings import Settings
from ._targets import Route, Target, device_failure, open_cuda, write_piece

# By the core's numbers. None where this torch is too old to have the dtype.
DTYPES: list[Any] = [getattr(torch, name, None) for name, *_ in _native.DTYPES]
# Quantized tensors cannot be allocated empty, so their blocks are plain integers.
BLOCK_DTYPES = [
    {1: torch.uint8, 4: torch.int32}[size] if name.startswith("q") else dtype
    for dtype, (name, size, *_) in zip(DTYPES, _native.DTYPES, strict=True)
]

HOST = Target(CPU, Route.HOST)

_DTYPE_OF, _BYTES_OF = operator.itemgetter(1), operator.itemgetter(2)

_MANY_BLOCKS = 256
_HEAP_BLOCK_BYTES = 64 << 10
_TENSOR_BYTES = 400  # About what torch allocates besides the data.


def dtype_id(dtype: torch.dtype) -> int:
    if dtype not in DTYPES:
        raise UnsupportedError(f"{dtype} is not supported")
    return DTYPES.index(dtype)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Many new objects set off full collections, which would cost more than making them."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # Otherwise another thread may have paused it, and have just resumed it.
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


class Blocks:
    """`bases[i]` holds block `i`: on its device, or, on the WHOLE route, in a file mapping."""

    def __init__(
        self,
        name: str,
        request: _native.Request,
        targets: Sequence[Target],
        settings: Settings,
        meter: Meter,
    ) -> None:
        self.name = name
        self.request = request
        self.settings = settings
        self.meter = meter
        traits = [(not target.has_storage, target.holds_sparse) for target in targets]
        with collector_paused():
            self._specs = request.arrange(settings.cast, settings.unshared, traits)
        self.targets = [targets[spec[0]] for spec in self._specs]
        self.bases: list[Any] = [None] * len(self._specs)
        # The base again, where it is already the block's one tensor.
        self.wholes: list[torch.Tensor | None] = [None] * len(self._specs)
        self.keeps_sparse_on_cpu = not all(target.holds_sparse for target in targets)
        meter.expect(sum(map(operator.itemgetter(3), self._specs)))

    def __len__(self) -> int:
        return len(self._specs)

    def subject(self, block: int) -> str:
        return f"{self.name}: {self.request.describe(block)}"

    def destination(self, block: int) -> int:
        return self._specs[block][0]

    def dtype(self, block: int) -> torch.dtype:
        dtype: torch.dtype = BLOCK_DTYPES[self._specs[block][1]]
        return dtype

    def size_bytes(self, block: int) -> int:
        return self._specs[block][2]

    def shadow(self) -> "Blocks":
        """A copy in which blocks can be loaded again, with no checksums and no progress."""
        twin = copy.copy(self)
        twin.bases, twin.wholes = list(self.bases), list(self.wholes)
        twin.settings, twin.meter = dataclasses.replace(self.settings, verify=False), Meter()
        return twin

    def load(self, blocks: Iterable[int]) -> None:
        """Brings the blocks to their targets."""
        groups: dict[int, list[int]] = {}
        for target, run in itertools.groupby(blocks, self.targets.__getitem__):
            groups.setdefault(id(target), []).extend(run)
        for group in groups.values():
            self._check(group)
        direct = []
        for group in groups.values():
            route = self.targets[group[0]].route
            if route is Route.WHOLE:
                self.load_file_backed(group)
            elif route is Route.HOST and self.settings.backing:
                direct.append(self.settings.backing(self, group))
            elif route is Route.HOST and self.settings.mmap:
                direct.append(self.map(group, False, {}))
            else:
                direct.append(group)
        lanes = []
        with collector_paused():
            for group in filter(None, direct):
                allocate = functools.partial(self._allocate, group)
                lanes.append((group, _native.with_warm_heap(self._heap_bytes(group), allocate)))
        self._fill(
            [
                self._lane(group, addresses)
                for group, addresses in lanes
                if self.targets[group[0]].route is not Route.META
            ]
        )

    def sole_layout(self, block: int) -> tuple[Any, Any]:
        """The shape of the tensor that fills the block, or None; its strides if not the usual."""
        return self._specs[block][4:]

    def fill(self, blocks: list[int]) -> None:
        """Fills bases that the caller has supplied. The blocks have one target."""
        if blocks:
            self._fill([self._lane(blocks)])

    def find_different(
        self, blocks: list[int], device: _native.Device, handles: list[int]
    ) -> list[int]:
        """The blocks whose bytes differ from those on the device."""
        settings = self.settings
        different = self.request.find_different(
            device, blocks, handles, settings.host_budget, settings.verify, self.meter
        )
        self.meter.count(sum(self._specs[block][3] for block in blocks))
        return different

    def load_file_backed(self, blocks: list[int]) -> None:
        """Brings the blocks to CPU memory that the kernel can reclaim, whatever their targets."""
        self._check(blocks, HOST)
        rest = self.map(blocks, self.settings.verify, {})
        if not rest:
            return
        offsets = lay_end_to_end(map(self.size_bytes, rest))
        memory = mapped_scratch(offsets[-1])
        for block, offset in zip(rest, offsets, strict=False):
            self._wrap(block, memory, offset)
        self._fill([(_native.cpu_device(), rest, self._addresses(rest))])

    def _check(self, blocks: list[int], target: Target | None = None) -> None:
        target = target or self.targets[blocks[0]]
        for number in dict.fromkeys(map(_DTYPE_OF, map(self._specs.__getitem__, blocks))):
            name, dtype = _native.DTYPES[number][0], DTYPES[number]
            if dtype is None:
                message = f"torch {torch.__version__} has no {name}"
            elif not target.holds(dtype):
                message = f"{target.device} cannot hold {name}"
            else:
                continue
            block = next(block for block in blocks if self._specs[block][1] == number)
            castable = "float" in name and not name.startswith("float4")
            remedy = (
                "pass dtype=torch.float16 or torch.float32 to cast it on the way"
                if castable
                else "leave it out with keys=, or put it on the CPU with device_map="
            )
            raise UnsupportedError(f"{self.subject(block)}: {message}; {remedy}")

    def check_bare_storages(self) -> None:
        for block in self.request.bare_blocks():
            if not self.targets[block].has_storage:
                raise UnsupportedError(
                    f"{self.subject(block)}: the file holds a bare storage, and "
                    f"{self.targets[block].device} has no storages; load it to the CPU"
                )

    def map(self, blocks: list[int], verify: bool, mappings: dict[int, Any]) -> list[int]:
        """Maps the blocks that can be used as they lie in the file, and returns the others.

        Calls that are given the same `mappings` map each file once.
        """
        mapped, rest = [], []
        for block, place in zip(blocks, self.request.map(blocks, mappings), strict=True):
            if place is None:
                rest.append(block)
            else:
                self._wrap(block, *place)
                mapped.append(block)
        if verify:
            self._fill([(None, mapped, [])])
        return rest

    def _wrap(self, block: int, memory: Any, offset: int) -> None:
        dtype = self.dtype(block)
        count = self.size_bytes(block) // dtype.itemsize
        self.wholes[block] = None
        self.bases[block] = (
            torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
            if count
            else torch.empty(1 if self.size_bytes(block) else 0, dtype=dtype, device=CPU)
        )

    def _heap_bytes(self, blocks: list[int]) -> int:
        """What allocating the blocks takes from the C heap, in pieces too small for huge pages."""
        if len(blocks) < _MANY_BLOCKS or self.targets[blocks[0]].route is not Route.HOST:
            return 0
        sizes = map(_BYTES_OF, map(self._specs.__getitem__, blocks))
        return sum(filter(_HEAP_BLOCK_BYTES.__gt__, sizes), _TENSOR_BYTES * len(blocks))

    def _allocate(self, blocks: list[int]) -> list[int] | None:
        """Returns the blocks' addresses, if the engine will want them and they are safe to ask."""
        target = self.targets[blocks[0]]
        device, specs, bases, wholes = target.device, self._specs, self.bases, self.wholes
        # A torch mode can redirect any allocation, and the engine trusts the addresses it is given.
        has_mode = torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
        # With many small tensors, parsing the arguments for each is a cost that shows. So is coming
        # back for an address, once the tensor has left the processor's cache.
        is_hurried = target.route in (Route.HOST, Route.CUDA) and not has_mode
        twins: dict[int, torch.Tensor] = {}  # By the id of a spec.
        models: dict[int, torch.Tensor] = {}  # By dtype.
        addresses = []
        empty_like = torch.empty_like
        block = blocks[0]
        try:
            for block in blocks:
                twin = twins.get(id(specs[block]))
                if twin is not None:
                    base = wholes[block] = bases[block] = empty_like(twin)
                else:
                    base = self._allocate_one(block, models)
                    if is_hurried and wholes[block] is not None and specs[block][5] is None:
                        twins[id(specs[block])] = base
                if is_hurried:
                    addresses.append(base.data_ptr())
        except (RuntimeError, MemoryError, TypeError) as error:
            raise self._failure(block, error) from error
        for block in blocks if has_mode else blocks[:1]:
            base = bases[block]
            if type(base) is not torch.Tensor or base.device != device:
                raise DeviceError(
                    f"{self.name}: asked for a tensor on {device}, "
                    f"torch gave a {type(base).__name__} on {base.device}"
                )
        return addresses if is_hurried else None

    def _allocate_one(self, block: int, models: dict[int, torch.Tensor]) -> torch.Tensor:
        target = self.targets[block]
        _, number, size_bytes, _, shape, strides = self._specs[block]
        if number not in models:
            models[number] = torch.empty(0, dtype=BLOCK_DTYPES[number], device=target.device)
        model = models[number]
        if shape is not None and strides is None:
            base = self.wholes[block] = model.new_empty(shape)
        elif shape is not None and strides is not None and target.route is not Route.VIEWS:
            base = self.wholes[block] = model.new_empty_strided(shape, strides)
        else:
            base, self.wholes[block] = model.new_empty(-(-size_bytes // model.element_size())), None
        self.bases[block] = base
        return base

    def _addresses(self, blocks: list[int]) -> list[int]:
        return [self.bases[block].data_ptr() for block in blocks]

    def _lane(
        self, blocks: list[int], addresses: list[int] | None = None
    ) -> tuple[_native.Device, list[int], list[int]]:
        target = self.targets[blocks[0]]
        if target.route is Route.VIEWS:
            # Not a closure: a traceback keeps a function's cells, and with them all the blocks.
            return _native.callback_device(self._write_slot), blocks, blocks
        if target.route is Route.STREAMS:
            return _streams.open_device(target.device, self.bases, self._failure), blocks, blocks
        try:
            device = (
                open_cuda(target.device) if target.route is Route.CUDA else _native.cpu_device()
            )
        except Error as error:
            raise type(error)(f"{self.name}: {error}") from None
        return device, blocks, addresses or self._addresses(blocks)

    def _fill(self, lanes: list[Any]) -> None:
        settings = self.settings
        self.meter.count(
            self.request.fill(lanes, settings.host_budget, settings.verify, self.meter)
        )

    def _failure(self, block: int, error: Exception) -> Error:
        return device_failure(self.subject(block), self.targets[block].device, error)

    def _write_slot(self, slot: Any, copies: list[tuple[int, int, int, int]]) -> None:
        for block, block_offset, slot_offset, size_bytes in copies:
            dtype = self.dtype(block)
            count = size_bytes - size_bytes % dtype.itemsize
            if count == 0:
                continue
            piece = torch.frombuffer(slot, dtype=torch.uint8, count=count, offset=slot_offset)
            if slot_offset % dtype.itemsize:
                piece = piece.clone()
            try:
                write_piece(self.bases[block], block_offset // dtype.itemsize, piece.view(dtype))
            except (RuntimeError, MemoryError) as error:
                raise self._failure(block, error) from error
