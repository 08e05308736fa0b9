"""CPU tensors whose memory is a file's, so that the kernel can reclaim it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .. import _native
from .._base.platform import system
from .._base.scratch import mapped_scratch, named_scratch
from .._compat import private
from .._devices.memory import on_buffer, on_storage
from .._devices.routes import HOST
from .._transfer.tensors import is_plain

LARGE_BYTES = 256 << 10  # Below this, a temporary file costs more than the RAM that it saves.

# An attribute of each backed storage, which torch keeps while any tensor uses the storage. It maps
# the same part of the checkpoint anew, or gives None.
_REMAP = "_tensorlift_remap"

NEEDS = (
    private.is_functorch_wrapper,
    private.is_functional_wrapper,
    private.storage_from_weak,
    private.view_base,
)

_COPY = torch.Tensor.copy_


def _in_scratch() -> None:
    return None


def _is_remapped() -> None:
    return None


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Dense, and of no class with rules of its own."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and is_plain(tensor)
        # The wrappers of vmap, grad and functionalization pass for plain tensors.
        and not private.is_functorch_wrapper(tensor)
        and not private.is_functional_wrapper(tensor)
    )


def is_large(tensor: torch.Tensor) -> bool:
    return is_ordinary(tensor) and tensor.is_cpu and tensor.nbytes >= LARGE_BYTES


def is_mapped(tensor: torch.Tensor) -> bool:
    """Whether its memory is a file's, whatever its size."""
    return tensor.is_cpu and is_ordinary(tensor) and hasattr(tensor.untyped_storage(), _REMAP)


def is_backed(tensor: torch.Tensor) -> bool:
    return is_large(tensor) and hasattr(tensor.untyped_storage(), _REMAP)


def mark_mapped(tensor: torch.Tensor, map_again: Callable[[], torch.UntypedStorage | None]) -> None:
    setattr(tensor.untyped_storage(), _REMAP, map_again)


def may_be_sole_owner(tensor: torch.Tensor) -> bool:
    """False if something else is known to use the tensor's memory."""
    storage = tensor.untyped_storage()
    if private.view_base.of(tensor) is not None or storage.is_shared() or tensor.is_pinned():
        return False
    count = private.storage_use_count.find()  # torch-directml's torch, 2.4.1 for the CPU, lacks it.
    if count is None:
        return True
    unshared = torch.empty(0, device="cpu")
    alone = unshared.untyped_storage()
    return bool(count(private.storage_id.of(storage)) == count(private.storage_id.of(alone)))


def assign_if_sole_owner(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """`tensor.data = data`, which is taken back if the old storage lives on without the tensor."""
    old, geometry = StorageWeakRef(tensor.untyped_storage()), HOST.geometry(tensor)
    tensor.data = data
    survivor = private.storage_from_weak(old.cdata)
    if survivor is not None:
        tensor.data = on_storage(survivor, tensor.dtype, geometry)
    return survivor is None


def _scratch_storage(size_bytes: int) -> torch.UntypedStorage:
    """Zeros in a temporary file. There can be thousands."""
    if not system.CAN_REOPEN_TEMPORARY_FILES:
        return on_buffer(mapped_scratch(size_bytes), 0, torch.uint8, size_bytes).untyped_storage()
    with named_scratch(size_bytes) as path:  # Unlike Python's mappings, torch's keep no descriptor.
        whole = torch.UntypedStorage.from_file(path, True, size_bytes)
    # A slice, or multiprocessing would take it for its own shared memory.
    storage: torch.UntypedStorage = whole[:size_bytes]
    return storage


def zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Backed by a temporary file if it is large."""
    total = math.prod(shape) * dtype.itemsize
    if total < LARGE_BYTES:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    storage = _scratch_storage(total)
    setattr(storage, _REMAP, _in_scratch)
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
    """`to.copy_(source)`, for a backed tensor that may be the sole user of its memory.

    A copy into a temporary file is written to disk, and one into a mapped checkpoint takes RAM. So
    if the source is still as its checkpoint has it, `to` gets a mapping of its own instead.
    """
    is_checkpoints = getattr(to.untyped_storage(), _REMAP) is not _in_scratch
    if is_backed(source) and _fills_alike(to, source):
        held = source.untyped_storage()
        if is_checkpoints and _is_same(to.untyped_storage(), held):  # As for a tied weight.
            return
        fresh = getattr(held, _REMAP)()
        if fresh is not None and _is_same(fresh, held):
            setattr(fresh, _REMAP, _is_remapped)
            if assign_if_sole_owner(to, on_storage(fresh, to.dtype, HOST.geometry(to))):
                torch.autograd.graph.increment_version(to)
                return
    if is_checkpoints:
        assign_if_sole_owner(to, like(to, to.dtype))
    _COPY(to, source)


def _fills_alike(*tensors: torch.Tensor) -> bool:
    fills = all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors)
    return fills and len({(tensor.dtype, tensor.stride()) for tensor in tensors}) == 1


def _is_same(one: torch.UntypedStorage, other: torch.UntypedStorage) -> bool:
    return _native.same_bytes(one.data_ptr(), other.data_ptr(), one.nbytes())
