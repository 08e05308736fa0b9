"""Tensors in temporary files, which a program can resize as it can any other.

torch cannot resize memory that it did not allocate. So `resize_` first moves such a tensor to RAM,
for as long as any is alive, also after the patch that made it has ended.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _native
from .._base.errors import UnsupportedError
from .._base.scratch import reserved_scratch
from .._base.strides import Geometry
from .._compat import private
from .._devices.memory import on_buffer, on_storage
from .._devices.routes import HOST
from . import file_backed, ownership
from .edits import Edits

_alive: set[object] = set()
_edits = Edits()


def new_memory(size_bytes: int) -> tuple[_native.Scratch, memoryview]:
    """Room for tensors, and the buffer to make them over."""
    scratch = reserved_scratch(size_bytes)
    buffer = memoryview(scratch.memory())  # type: ignore[arg-type]
    weakref.finalize(buffer, _release, _hold()).atexit = False
    return scratch, buffer


def zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """In a temporary file if it is large."""
    size_bytes = math.prod(shape) * dtype.itemsize
    if size_bytes < file_backed.LARGE_BYTES:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    storage = on_buffer(new_memory(size_bytes)[1], 0, torch.uint8, size_bytes).untyped_storage()
    file_backed.mark(storage)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return on_storage(storage, dtype, Geometry(0, tuple(shape), strides))


def zeros_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    made = zeros(tensor.shape, dtype)
    if tensor.is_contiguous():
        return made
    strides = torch.empty_like(tensor, device="cpu").stride()  # Untouched, it takes no RAM.
    return made.set_(made.untyped_storage(), 0, tensor.shape, strides)


def _hold() -> object:
    token = object()
    _alive.add(token)
    if len(_alive) == 1:
        _edits.wrap(torch.UntypedStorage, "resize_", _resize_storage)
        _edits.wrap(torch.Tensor, "resize_", _resize_tensor)
        _edits.wrap(torch.Tensor, "resize_as_", _resize_tensor)
    return token


def _release(token: object) -> None:
    _alive.discard(token)
    if not _alive:
        _edits.undo()


def _move_to_ram(storage: torch.UntypedStorage, keeps_bytes: bool = True) -> bool:
    """In place, for all its tensors. False if this torch cannot."""
    swap = private.swap_storage_memory.find()
    if swap is None:
        return False
    other = storage.clone() if keeps_bytes else torch.UntypedStorage(0, device="cpu")
    swap(storage, other)
    file_backed.mark(storage, False)
    vars(storage)["old_memory"] = other  # A NumPy array may still point there.
    return True


def _resize_storage(original: Callable[..., Any], storage: Any, /, *args: Any) -> Any:
    if file_backed.is_in_file(storage):
        _move_to_ram(storage, keeps_bytes=args != (0,))
    return original(storage, *args)


def _resize_tensor(original: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not file_backed.is_mapped(tensor):
        return original(tensor, *args, **kwargs)
    # A failed attempt would leave the tensor with a shape that its memory cannot hold.
    geometry = HOST.geometry(tensor)
    wanted = original(torch.empty(0, dtype=tensor.dtype, device="meta"), *args, **kwargs)
    grows = (geometry.offset + wanted.numel()) * tensor.itemsize > tensor.untyped_storage().nbytes()
    if grows and not _move_to_ram(tensor.untyped_storage()):
        in_ram = on_storage(tensor.untyped_storage().clone(), tensor.dtype, geometry)
        if not ownership.assign_if_sole_owner(tensor, in_ram):
            raise UnsupportedError(
                f"under tensorlift's patch, torch {torch.__version__} cannot grow a large tensor "
                "that shares its memory; clone it first"
            )
    return original(tensor, *args, **kwargs)
