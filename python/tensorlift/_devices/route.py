"""What a route is: one way of moving bytes between the engine and the tensors of one device.

A load works on blocks. A block is a range of a file that becomes one allocation, its base; the
tensors that the caller gets are that base, or views of it. A load calls, in this order:

1. `start`, before anything is read;
2. `map`, for the blocks that can be used where they lie in the file;
3. `allocate`, for the others;
4. `write`, whose result the engine fills;
5. `finish`, once it has;
6. `view`, for each tensor on a device without storage.

A save or an offload calls `span` and `geometry` for each tensor, then `read`.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from .. import _native
from .._base.errors import DeviceError, UnsupportedError
from .._base.strides import Geometry, reach
from .._compat.queries import may_have_mode
from . import directml
from .dtypes import ALLOCATED_DTYPES
from .failures import TRANSFER_ERRORS, device_failure
from .memory import flat_view, on_buffer

Labels: TypeAlias = Callable[[int], str]  # What an error calls the base at a position.


def labels_at(labels: Labels, positions: Sequence[int]) -> Labels:
    """For a selection. Not a closure: a traceback keeps a function's cells, and their tensors."""
    return functools.partial(_label_at, labels, positions)


def _label_at(labels: Labels, positions: Sequence[int], at: int) -> str:
    return labels(positions[at])


class Allocation(NamedTuple):
    bases: list[torch.Tensor]
    # Each base again, where it already has the shape and strides of its block's only tensor.
    finished: Sequence[torch.Tensor | None] = ()
    addresses: Sequence[int] = ()  # Of the bases, if they are known.
    scratch: Sequence[_native.Scratch] = ()  # The temporary files that they lie in.


class Buffers(NamedTuple):
    """Tensors as the engine knows them. They must be kept until it has finished."""

    device: _native.Device
    handles: Sequence[int]
    tensors: Sequence[torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Route(abc.ABC):
    device: torch.device

    copies_pieces = True  # Part of a tensor can be written or read by itself.
    has_addresses = False  # The engine takes `data_ptr` as a handle.
    has_data = True
    has_storage_slices = False
    has_strided_allocations = True
    is_slow_with_mappings = False  # torch's copies to or from a file mapping crawl.
    verifies_mapped = True  # Mapped blocks are read once, for their checksums.
    writes_mapped = True  # If not, they are read-only, and Windows commits no memory for them.

    @classmethod
    @abc.abstractmethod
    def serves(cls, device: torch.device) -> bool:
        """Is asked only if no route before it in `routes.ROUTES` does."""

    @abc.abstractmethod
    def write(self, allocation: Allocation, labels: Labels) -> Buffers:
        """The engine's way into packed tensors, after the work that is queued on them."""

    @abc.abstractmethod
    def read(self, bases: list[torch.Tensor], labels: Labels) -> Buffers:
        """The engine's way out of results of `span`, after the work that is queued on them."""

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def has_storage(self) -> bool:
        return True

    @property
    def holds_sparse(self) -> bool:
        return not directml.is_directml(self.device)

    def holds(self, dtype: torch.dtype) -> bool:
        if directml.is_directml(self.device):
            return directml.holds(self.device, dtype)
        return self.device.type != "mps" or dtype not in (torch.float64, torch.complex128)

    def check_dtype(self, dtype: torch.dtype, label: Callable[[], str]) -> None:
        if not self.holds(dtype):
            raise UnsupportedError(
                f"{label()}: {self.device} cannot hold {dtype}; pass dtype= to cast it"
            )

    def start(self) -> None:  # noqa: B027
        """Raises if the device cannot be used."""

    def carry_over(self) -> Callable[[], None] | None:
        """A function after which another thread loads as this one does. None if no thread can."""
        return None

    def maps(self, size_bytes: int) -> bool:
        """Whether a block of this size is kept out of RAM, in its own file where possible."""
        return False

    def map(
        self, request: _native.Request, specs: dict[int, _native.BlockSpec]
    ) -> dict[int, torch.Tensor]:
        """Bases over the file's own bytes, for some of the blocks of which `maps` is true."""
        return map_blocks(request, specs, {}, self.writes_mapped)

    def allocate(self, specs: Sequence[_native.BlockSpec], labels: Labels) -> Allocation:
        # A torch mode can redirect any allocation, and the engine trusts the addresses it is given.
        has_mode = may_have_mode()
        # With many small tensors, parsing the arguments for each is a cost that shows. So is coming
        # back for an address, once the tensor has left the processor's cache.
        is_hurried = self.has_addresses and not has_mode
        alike: dict[_native.BlockSpec, torch.Tensor] = {}
        empties: dict[_native.DType, torch.Tensor] = {}
        bases: list[torch.Tensor] = []
        finished: list[torch.Tensor | None] = []
        addresses = []
        empty_like = torch.empty_like
        try:
            for spec in specs:
                earlier = alike.get(spec)
                if earlier is not None:
                    base = empty_like(earlier)
                    finished.append(base)
                else:
                    base, is_finished = self._allocate_one(spec, empties)
                    finished.append(base if is_finished else None)
                    if is_hurried and is_finished and spec.strides is None:
                        alike[spec] = base
                if is_hurried:
                    addresses.append(base.data_ptr())
                bases.append(base)
        except (*TRANSFER_ERRORS, TypeError) as error:
            raise device_failure(labels(len(bases)), self.device, error) from error
        for at, base in enumerate(bases if has_mode else bases[:1]):
            if type(base) is not torch.Tensor or base.device != self.device:
                raise DeviceError(
                    f"{labels(at)}: asked for a tensor on {self.device}, "
                    f"torch gave a {type(base).__name__} on {base.device}"
                )
        return Allocation(bases, finished, addresses)

    def _allocate_one(
        self, spec: _native.BlockSpec, empties: dict[_native.DType, torch.Tensor]
    ) -> tuple[torch.Tensor, bool]:
        dtype, shape, strides = spec.dtype, spec.shape, spec.strides
        if dtype not in empties:  # torch parses `new_empty` sooner than `empty`.
            empties[dtype] = torch.empty(0, dtype=ALLOCATED_DTYPES[dtype], device=self.device)
        empty = empties[dtype]
        if shape is not None and strides is None:
            return empty.new_empty(shape), True
        if shape is not None and strides is not None and self.has_strided_allocations:
            return empty.new_empty_strided(shape, strides), True
        return empty.new_empty(-(-spec.size_bytes // dtype.size_bytes)), False

    def finish(self, allocation: Allocation) -> None:  # noqa: B027
        """The bases have their bytes."""

    def view(
        self, base: torch.Tensor, geometry: Geometry, label: Callable[[], str]
    ) -> torch.Tensor:
        """A tensor of the base's dtype, made without its storage."""
        return base.as_strided(geometry.shape, geometry.strides, geometry.offset)

    def span(self, tensor: torch.Tensor) -> torch.Tensor:
        """The memory from a plain tensor's first element to its last."""
        if tensor.is_contiguous():
            return tensor
        return flat_view(tensor, 0, reach(tensor.shape, tensor.stride()))

    def geometry(self, tensor: torch.Tensor) -> Geometry:
        """Where the tensor is in what `read` gives of its storage or, without one, of its span."""
        offset = int(tensor.storage_offset()) if self.has_storage else 0
        return Geometry(offset, tuple(tensor.shape), tensor.stride())

    def upload(
        self, tensor: torch.Tensor, label: Callable[[], str], dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """torch's own copy of a CPU tensor."""
        dtype = dtype or tensor.dtype
        self.check_dtype(dtype, label)
        try:
            copy = torch.empty(tensor.shape, dtype=dtype, device=self.device).copy_(tensor)
            directml.note_upload(copy, has_views=False)
            return copy
        except TRANSFER_ERRORS as error:
            raise device_failure(label(), self.device, error) from error


def map_blocks(
    request: _native.Request,
    specs: dict[int, _native.BlockSpec],
    mappings: dict[int, _native.Memory | None] | None,
    is_writable: bool = True,
) -> dict[int, torch.Tensor]:
    """Calls that are given the same `mappings` map each file once. None maps each block alone."""
    places = request.map(list(specs), mappings, is_writable)
    return {
        block: on_buffer(place.memory, place.offset, ALLOCATED_DTYPES[spec.dtype], spec.size_bytes)
        for (block, spec), place in zip(specs.items(), places, strict=True)
        if place is not None
    }
