"""CPU tensors whose memory is a file's, so that the kernel can reclaim it."""

import ctypes
import functools
import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _native
from .._blocks import Blocks
from .._errors import Error
from .._scratch import scratch_storage
from .._swap import is_plain

LARGE_BYTES = 256 << 10  # Below this, a temporary file costs more than the RAM that it saves.

# A mapped checkpoint holds two descriptors and a thread, and a data set can have many files.
_MOST_MAPPED = 128
_mapped: "weakref.WeakSet[Backing]" = weakref.WeakSet()

# An attribute of each backed storage, which torch keeps while any tensor uses the storage. It maps
# the same part of the checkpoint anew, or gives None.
_TWIN = "_tensorlift_twin"

_COPY = torch.Tensor.copy_


def _in_scratch() -> None:
    return None


def _is_twin() -> None:
    return None


def size_bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Dense, and of no class with rules of its own."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and is_plain(tensor)
        # The wrappers of vmap, grad and functionalization pass for plain tensors.
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._is_functional_tensor(tensor)
    )


def is_large(tensor: torch.Tensor) -> bool:
    return is_ordinary(tensor) and tensor.is_cpu and size_bytes(tensor) >= LARGE_BYTES


def is_mapped(tensor: torch.Tensor) -> bool:
    """Whether its memory is a file's, whatever its size."""
    return tensor.is_cpu and is_ordinary(tensor) and hasattr(tensor.untyped_storage(), _TWIN)


def is_backed(tensor: torch.Tensor) -> bool:
    return is_large(tensor) and hasattr(tensor.untyped_storage(), _TWIN)


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Whether nothing else would notice if the tensor got other memory."""
    storage = tensor.untyped_storage()
    is_alone = _users(tensor) == _users(torch.empty(0, device="cpu"))
    return is_alone and tensor._base is None and not storage.is_shared() and not tensor.is_pinned()


def _users(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    if not hasattr(torch._C, "_storage_Use_Count"):
        # torch-directml's torch, 2.4.1 without CUDA. The count follows the object's vtable pointer.
        return ctypes.c_uint32.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value
    count: int = torch._C._storage_Use_Count(storage._cdata)
    return count


def zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Backed by a temporary file if it is large."""
    total = math.prod(shape) * dtype.itemsize
    if total < LARGE_BYTES:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    storage = scratch_storage(total)
    setattr(storage, _TWIN, _in_scratch)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As `zeros_like`."""
    made = zeros(tensor.shape, dtype)
    if tensor.is_contiguous():
        return made
    strides = torch.empty_like(tensor, device="cpu").stride()  # Untouched, it takes no RAM.
    return made.set_(made.untyped_storage(), 0, tensor.shape, strides)


def overwrite(to: torch.Tensor, source: torch.Tensor) -> None:
    """`to.copy_(source)`, for a backed tensor that is the sole user of its memory.

    A copy into a temporary file is written to disk, and one into a mapped checkpoint takes RAM. So
    if the source is still as its checkpoint has it, `to` gets a mapping of its own instead.
    """
    old = to.untyped_storage()
    is_checkpoints = getattr(old, _TWIN) is not _in_scratch
    if is_backed(source) and _fills_alike(to, source):
        held = source.untyped_storage()
        if is_checkpoints and _is_same(old, held):  # As for the second name of a tied weight.
            return
        fresh = getattr(held, _TWIN)()
        if fresh is not None and _is_same(fresh, held):
            setattr(fresh, _TWIN, _is_twin)
            to.set_(fresh, 0, to.shape, to.stride())
            return
    if is_checkpoints:
        made = like(to, to.dtype)
        to.set_(made.untyped_storage(), 0, made.shape, made.stride())
    _COPY(to, source)


def _fills_alike(*tensors: torch.Tensor) -> bool:
    fills = all(tensor.untyped_storage().nbytes() == size_bytes(tensor) for tensor in tensors)
    return fills and len({(tensor.dtype, tensor.stride()) for tensor in tensors}) == 1


def _is_same(one: torch.UntypedStorage, other: torch.UntypedStorage) -> bool:
    return _native.same_bytes(one.data_ptr(), other.data_ptr(), one.nbytes())


class Backing:
    """Loads one checkpoint's CPU blocks: mapped where they lie, or else into temporary files."""

    def __init__(self, checkpoint: _native.Checkpoint, is_lazy: bool) -> None:
        self._checkpoint = checkpoint
        self._is_lazy = is_lazy  # The caller asked for a mapping, and so for no checksums.
        self._mappings: dict[int, Any] = {}
        self._spare_mappings: dict[int, Any] = {}
        self._used_spares: set[tuple[int, int]] = set()

    @functools.cached_property
    def _may_map(self) -> bool:
        """A file that could be rewritten unnoticed would change, or kill, its tensors."""
        if self._is_lazy:
            return True
        return len(_mapped) < _MOST_MAPPED and self._checkpoint.preserve() is not None

    def __call__(self, blocks: Blocks, group: list[int]) -> list[int]:
        rest = [block for block in group if blocks.size_bytes(block) <= mmap.PAGESIZE]
        sizable = [block for block in group if blocks.size_bytes(block) > mmap.PAGESIZE]
        unmapped = self._map(blocks, sizable) if sizable and self._may_map else sizable
        large = [block for block in unmapped if blocks.size_bytes(block) >= LARGE_BYTES]
        for block in large:
            dtype = blocks.dtype(block)
            blocks.bases[block] = zeros([-(-blocks.size_bytes(block) // dtype.itemsize)], dtype)
        blocks.fill(large)
        return sorted({*rest, *unmapped}.difference(large))

    def _map(self, blocks: Blocks, group: list[int]) -> list[int]:
        verify = blocks.settings.verify and not self._is_lazy
        unmapped = blocks.map(group, verify, self._mappings)
        for block in set(group).difference(unmapped):
            make: Callable[[], Any] = functools.partial(
                self._map_again, blocks.request, block, blocks.size_bytes(block)
            )
            setattr(blocks.bases[block].untyped_storage(), _TWIN, make)
            _mapped.add(self)
        return unmapped

    def _map_again(
        self, request: _native.Request, block: int, count: int
    ) -> torch.UntypedStorage | None:
        try:
            (place,) = request.map([block], self._spare_mappings)
        except Error:  # The file has been rewritten.
            return None
        if place is None or (id(place[0]), place[1]) in self._used_spares:
            return None
        memory, offset = place
        self._used_spares.add((id(memory), offset))
        flat = torch.frombuffer(memory, dtype=torch.uint8, count=count, offset=offset)
        return flat.untyped_storage()
