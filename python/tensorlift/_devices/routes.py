"""The routes, and the choice among them. To add one, write its class and list it in `ROUTES`."""

import abc
import functools
import os
from collections import Counter
from collections.abc import Callable, Sequence

import torch

from .. import _native
from .._base.errors import ArgumentError, Error, UnsupportedError, warn
from .._base.scratch import lay_end_to_end, mapped_scratch, reserved_scratch
from .._base.strides import Geometry
from . import directml, streams
from .dtypes import ALLOCATED_DTYPES
from .failures import TRANSFER_ERRORS, device_failure
from .memory import flat_view, on_buffer, scratch_like
from .names import CPU, is_nvidia
from .probe import probe
from .route import Allocation, Buffers, Labels, Route, labels_at, map_blocks

_ENGINE_CPU = _native.cpu_device()

_MANY_BLOCKS = 256
_HEAP_BLOCK_BYTES = 64 << 10  # Larger blocks get pages of their own.
_TENSOR_BYTES = 400  # About what torch allocates besides the data.

_LEAST_SCRATCH_BYTES = 64 << 10
_OWN_SCRATCH_BYTES = 1 << 20
_MOST_SCRATCHES = 30_000  # Linux allows a process 65,530 mappings.


class DirectRoute(Route):
    """The engine reaches tensors by their addresses, with no help from torch."""

    has_addresses = True
    has_storage_slices = True

    @abc.abstractmethod
    def engine_device(self) -> _native.Device:
        """Its copies come after the work that is now queued on the device."""

    def write(self, allocation: Allocation, labels: Labels) -> Buffers:
        addresses = allocation.addresses or [base.data_ptr() for base in allocation.bases]
        try:
            return Buffers(self.engine_device(), addresses, allocation.bases)
        except Error as error:
            raise type(error)(f"{labels(0)}: {error}") from None

    def read(self, bases: list[torch.Tensor], labels: Labels) -> Buffers:
        return self.write(Allocation(bases), labels)


class HostRoute(DirectRoute):
    """The CPU: the engine reads straight into the tensor."""

    @classmethod
    def serves(cls, device: torch.device) -> bool:
        return device.type == "cpu"

    def engine_device(self) -> _native.Device:
        return _ENGINE_CPU

    def carry_over(self) -> Callable[[], None]:
        return streams.carry_over([])

    def allocate(self, specs: Sequence[_native.BlockSpec], labels: Labels) -> Allocation:
        heap_bytes = sum(
            count * (_TENSOR_BYTES + (spec.size_bytes < _HEAP_BLOCK_BYTES) * spec.size_bytes)
            for spec, count in Counter(specs if len(specs) >= _MANY_BLOCKS else ()).items()
        )
        allocate = functools.partial(super().allocate, specs, labels)
        allocation: Allocation = _native.with_warm_heap(heap_bytes, allocate)
        return allocation


class MmapRoute(HostRoute):
    """The CPU with `mmap=True`: lazy mappings of the file, and RAM for what cannot be mapped."""

    verifies_mapped = False

    def maps(self, size_bytes: int) -> bool:
        return True


class ScratchRoute(HostRoute):
    """CPU memory that the kernel can reclaim: mappings of the file, or else a temporary file.

    Once it is filled, it must only be read.
    """

    writes_mapped = False

    def maps(self, size_bytes: int) -> bool:
        return True

    def allocate(self, specs: Sequence[_native.BlockSpec], labels: Labels) -> Allocation:
        *offsets, total = lay_end_to_end(spec.size_bytes for spec in specs)
        memory = mapped_scratch(total)
        return Allocation(
            [
                on_buffer(memory, offset, ALLOCATED_DTYPES[spec.dtype], spec.size_bytes)
                for spec, offset in zip(specs, offsets, strict=True)
            ]
        )


class LentRoute(ScratchRoute):
    """The same for blocks that are shown to a program's own code, which may write to them."""

    def map(
        self, request: _native.Request, specs: dict[int, _native.BlockSpec]
    ) -> dict[int, torch.Tensor]:
        return map_blocks(request, specs, None if len(specs) == 1 else {})


class PrivateCopyRoute(HostRoute):
    """CPU tensors that own their data, yet take little RAM: copies in temporary files.

    A mapping of the checkpoint would save the copy, but would follow, or block, its file's writers.
    """

    def __init__(self, detaches: bool = True) -> None:
        """With `detaches`, later writes take RAM. Without, they go on to the disk."""
        super().__init__(CPU)
        self._detaches = detaches

    def maps(self, size_bytes: int) -> bool:
        return size_bytes >= _LEAST_SCRATCH_BYTES

    def map(
        self, request: _native.Request, specs: dict[int, _native.BlockSpec]
    ) -> dict[int, torch.Tensor]:
        return {}

    def allocate(self, specs: Sequence[_native.BlockSpec], labels: Labels) -> Allocation:
        # A large block has memory to itself, which goes when it does. The others share.
        parts = [[at] for at, spec in enumerate(specs) if spec.size_bytes >= _OWN_SCRATCH_BYTES]
        parts.append([at for at, spec in enumerate(specs) if spec.size_bytes < _OWN_SCRATCH_BYTES])
        bases: dict[int, torch.Tensor] = {}
        scratches = []
        for part in parts:
            *offsets, total = lay_end_to_end(specs[at].size_bytes for at in part)
            if total < _LEAST_SCRATCH_BYTES or _native.scratch_count() >= _MOST_SCRATCHES:
                continue
            try:
                scratch, buffer = self.new_memory(total)
            except OSError as error:
                warn(f"{labels(part[0])}: {error.strerror}; the rest of the load goes to RAM")
                break
            scratches.append(scratch)
            for at, offset in zip(part, offsets, strict=True):
                bases[at] = self.on_memory(buffer, offset, specs[at])
        rest = [at for at in range(len(specs)) if at not in bases]
        in_ram = super().allocate([specs[at] for at in rest], labels_at(labels, rest))
        bases.update(zip(rest, in_ram.bases, strict=True))
        finished = dict(zip(rest, in_ram.finished, strict=True))
        order = range(len(specs))
        return Allocation(
            [bases[at] for at in order], list(map(finished.get, order)), (), scratches
        )

    def finish(self, allocation: Allocation) -> None:
        for scratch in allocation.scratch if self._detaches else ():
            scratch.detach()

    def new_memory(self, size_bytes: int) -> tuple[_native.Scratch, object]:
        scratch = reserved_scratch(size_bytes)
        return scratch, scratch.memory()

    def on_memory(self, buffer: object, offset: int, spec: _native.BlockSpec) -> torch.Tensor:
        return on_buffer(buffer, offset, ALLOCATED_DTYPES[spec.dtype], spec.size_bytes)


class MetaRoute(Route):
    """The meta device: tensors are allocated, and nothing is read."""

    has_data = False

    @classmethod
    def serves(cls, device: torch.device) -> bool:
        return device.type == "meta"

    def write(self, allocation: Allocation, labels: Labels) -> Buffers:
        raise UnsupportedError(f"{labels(0)}: the meta device holds no data")

    def read(self, bases: list[torch.Tensor], labels: Labels) -> Buffers:
        return self.write(Allocation(bases), labels)


class CudaRoute(DirectRoute):
    """NVIDIA's GPUs: the engine calls the driver, to copy between pinned slots and the tensor."""

    @classmethod
    def serves(cls, device: torch.device) -> bool:
        if not is_nvidia(device):
            return False
        chosen = os.environ.get("TENSORLIFT_CUDA_ROUTE") or "driver"
        if chosen not in ("driver", "streams"):
            raise ArgumentError(f'TENSORLIFT_CUDA_ROUTE is "driver" or "streams", not {chosen!r}')
        return chosen == "driver"

    def engine_device(self) -> _native.Device:
        stream = torch.cuda.current_stream(self.device)
        return _native.cuda_device(self.device.index, stream.cuda_stream)

    def start(self) -> None:
        # torch sets its streams up on the current GPU, which may be one that is not in use.
        with torch.cuda.device(self.device):
            self.engine_device()

    def carry_over(self) -> Callable[[], None]:
        return streams.carry_over([self.device])


class StreamsRoute(Route):
    """ROCm, XPU and their like: torch copies pinned slots, asynchronously, on a side stream."""

    has_storage_slices = True
    is_slow_with_mappings = True  # On ROCm.

    @classmethod
    def serves(cls, device: torch.device) -> bool:
        return probe(device).has_streams

    def carry_over(self) -> Callable[[], None]:
        return streams.carry_over([self.device])

    def write(self, allocation: Allocation, labels: Labels) -> Buffers:
        return self.read(allocation.bases, labels)

    def read(self, bases: list[torch.Tensor], labels: Labels) -> Buffers:
        return Buffers(streams.open_device(self.device, bases, labels), range(len(bases)), bases)


class ViewsRoute(Route):
    """A device whose views alias: torch copies each slot to or from a view of the tensor."""

    has_strided_allocations = False

    @classmethod
    def serves(cls, device: torch.device) -> bool:
        return probe(device).has_views

    @property
    def has_storage(self) -> bool:
        return probe(self.device).has_storage

    def write(self, allocation: Allocation, labels: Labels) -> Buffers:
        return self._buffers(self._write_piece, allocation.bases, labels)

    def read(self, bases: list[torch.Tensor], labels: Labels) -> Buffers:
        return self._buffers(self._read_piece, bases, labels)

    def _buffers(
        self, copy_piece: Callable[..., None], bases: list[torch.Tensor], labels: Labels
    ) -> Buffers:
        # Not a closure: a traceback keeps a function's cells, and would keep the tensors.
        copy_slot = functools.partial(self._copy_slot, copy_piece, bases, labels)
        return Buffers(_native.callback_device(copy_slot), range(len(bases)), bases)

    def _copy_slot(
        self,
        copy_piece: Callable[[torch.Tensor, torch.Tensor], None],
        bases: list[torch.Tensor],
        labels: Labels,
        slot: _native.Memory,
        copies: list[_native.Copy],
    ) -> None:
        for copy in copies:
            base = bases[copy.handle]
            width = base.element_size()
            if count := copy.size_bytes // width:
                in_slot = on_buffer(slot, copy.slot_offset, torch.uint8, count * width)
                try:
                    copy_piece(flat_view(base, copy.buffer_offset // width, count), in_slot)
                except TRANSFER_ERRORS as error:
                    raise device_failure(labels(copy.handle), self.device, error) from error

    @staticmethod
    def _write_piece(piece: torch.Tensor, in_slot: torch.Tensor) -> None:
        is_aligned = in_slot.data_ptr() % piece.element_size() == 0
        piece.copy_((in_slot if is_aligned else in_slot.clone()).view(piece.dtype))
        directml.note_upload(piece, has_views=True)

    @staticmethod
    def _read_piece(piece: torch.Tensor, in_slot: torch.Tensor) -> None:
        in_slot.view(piece.dtype).copy_(piece)


class WholeRoute(Route):
    """Any other device: blocks wait in file mappings, and torch copies each tensor whole."""

    copies_pieces = False
    writes_mapped = False

    @classmethod
    def serves(cls, device: torch.device) -> bool:
        return True

    @property
    def has_storage(self) -> bool:
        return False

    def maps(self, size_bytes: int) -> bool:
        return True

    def allocate(self, specs: Sequence[_native.BlockSpec], labels: Labels) -> Allocation:
        return SCRATCH.allocate(specs, labels)

    def write(self, allocation: Allocation, labels: Labels) -> Buffers:
        return SCRATCH.write(allocation, labels)

    def view(
        self, base: torch.Tensor, geometry: Geometry, label: Callable[[], str]
    ) -> torch.Tensor:
        return self.upload(super().view(base, geometry, label), label)

    def span(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def geometry(self, tensor: torch.Tensor) -> Geometry:
        return Geometry(0, tuple(tensor.shape), torch.empty(tensor.shape, device="meta").stride())

    def read(self, bases: list[torch.Tensor], labels: Labels) -> Buffers:
        copies = scratch_like(bases)
        for at, (copy, base) in enumerate(zip(copies, bases, strict=True)):
            try:
                copy.copy_(base)
            except TRANSFER_ERRORS as error:
                raise device_failure(labels(at), self.device, error) from error
        return SCRATCH.read(copies, labels)


# The first that serves a device is its route.
ROUTES: tuple[type[Route], ...] = (
    HostRoute,
    MetaRoute,
    CudaRoute,
    StreamsRoute,
    ViewsRoute,
    WholeRoute,
)

HOST = HostRoute(CPU)
MMAP = MmapRoute(CPU)
SCRATCH = ScratchRoute(CPU)
LENT = LentRoute(CPU)


def route_for(device: torch.device) -> Route:
    return next(route for route in ROUTES if route.serves(device))(device)
