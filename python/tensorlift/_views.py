"""Makes the tensors and storages of a checkpoint out of its filled blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _native
from ._blocks import DTYPES, Blocks
from ._errors import CorruptError, UnsupportedError
from ._slicing import reach
from ._targets import Route, Target, device_failure


class _NoStorage:
    """Stands for a storage on a device that has none, on its way to a rebuild function."""


def check_dtype(dtype: torch.dtype, target: Target, subject: Callable[[], str]) -> None:
    if not target.holds(dtype):
        raise UnsupportedError(
            f"{subject()}: {target.device} cannot hold {dtype}; pass dtype= to cast it"
        )


def upload(
    tensor: torch.Tensor,
    target: Target,
    subject: Callable[[], str],
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """A copy of a CPU tensor on the target. `subject` names it, should that fail."""
    dtype = dtype or tensor.dtype
    check_dtype(dtype, target, subject)
    try:
        return torch.empty(tensor.shape, dtype=dtype, device=target.device).copy_(tensor)
    except (RuntimeError, MemoryError) as error:
        raise device_failure(subject(), target.device, error) from error


class Views:
    def __init__(self, blocks: Blocks) -> None:
        self.blocks = blocks
        self._storages: dict[tuple[int, ...], Any] = {}
        self._references: dict[int, int] = {}  # By the id of a value of `_storages`.
        self._slices: dict[tuple[int, int, int], torch.UntypedStorage] = {}
        self._uploads: dict[tuple[Any, ...], torch.Tensor] = {}
        self._claimed: set[int] = set()
        self._viewed: dict[int, int] = {}  # The block of each tensor made here, by its id.

    def storage(self, reference: int) -> Any:
        """What a persistent id loads as."""
        fields = block, saved, declared, start, size_bytes = self.blocks.request.reference(
            reference
        )
        if fields not in self._storages:
            value: Any = _NoStorage()
            if self.blocks.targets[block].has_storage:
                dtype = DTYPES[declared]
                if declared == saved and self._is_cast(block, saved):
                    dtype = self.blocks.dtype(block)
                untyped = self._untyped(block, saved, start, size_bytes)
                value = torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)
            self._storages[fields] = value
            self._references[id(value)] = reference
        return self._storages[fields]

    def reference_of(self, storage: object) -> int | None:
        """None for a storage that is not one of this checkpoint's."""
        return self._references.get(id(storage))

    def subject(self, value: object) -> str:
        """What a message calls a tensor or a storage of this checkpoint."""
        reference = self.reference_of(value)
        if reference is not None:
            return self.blocks.subject(self.blocks.request.reference(reference)[0])
        block = self._viewed.get(id(value))
        if block is None:
            block = next((i for i, base in enumerate(self.blocks.bases) if base is value), None)
        return self.blocks.name if block is None else self.blocks.subject(block)

    def tensor(
        self,
        reference: int,
        dtype: torch.dtype | None,
        offset: int,
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> torch.Tensor:
        """A view of a reference. With no dtype, it has that of the storage's class."""
        block, saved, declared, start, size_bytes = self.blocks.request.reference(reference)
        if self._is_cast(block, saved):
            dtype, width = self.blocks.dtype(block), _saved_width(saved)
        else:
            dtype = dtype or DTYPES[declared]
            width = dtype.itemsize
        if self._is_slice(block, saved, start, size_bytes):
            storage = self._untyped(block, saved, start, size_bytes)
            tensor = self._on_storage(storage, dtype, offset, tuple(shape), tuple(strides))
        else:
            tensor = self.of_block(block, dtype, max(offset + start // width, 0), shape, strides)
        self._viewed[id(tensor)] = block
        return tensor

    def of_block(
        self,
        block: int,
        dtype: torch.dtype,
        offset: int,
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> torch.Tensor:
        base: torch.Tensor = self.blocks.bases[block]
        target = self.blocks.targets[block]
        shape, strides = tuple(shape), tuple(strides)
        if base is self.blocks.wholes[block] and block not in self._claimed:
            self._claimed.add(block)
            if (dtype, offset, shape, strides) == (base.dtype, 0, base.shape, base.stride()):
                return base
        if target.has_storage:
            return self._on_storage(base.untyped_storage(), dtype, offset, shape, strides)
        if dtype != base.dtype:
            raise UnsupportedError(
                f"{self.blocks.subject(block)}: {target.device} cannot view {base.dtype} as {dtype}"
            )
        if target.route is not Route.WHOLE:
            # Not a view to autograd, and with a version counter of its own.
            return base.as_strided(shape, strides, offset).data
        key = (block, offset, shape, strides)
        if key not in self._uploads:
            view = base.as_strided(shape, strides, offset)
            self._uploads[key] = upload(view, target, lambda: self.blocks.subject(block))
        return self._uploads[key].data

    def _on_storage(
        self,
        storage: torch.UntypedStorage,
        dtype: torch.dtype,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> torch.Tensor:
        # The core has checked the tensors it recognised; set_ would grow a storage for any other.
        end = offset + reach(shape, strides)
        if 0 not in shape and end * dtype.itemsize > storage.nbytes():
            raise CorruptError(f"{self.blocks.name}: a tensor reaches past the end of its storage")
        tensor = torch.empty(0, dtype=dtype, device=storage.device)
        return tensor.set_(storage, offset, shape, strides)

    def _is_cast(self, block: int, saved: int) -> bool:
        dtype = self.blocks.dtype(block)
        return dtype != DTYPES[saved] and dtype.is_floating_point

    def _is_slice(self, block: int, saved: int, start: int, size_bytes: int) -> bool:
        """Whether the reference is part of a block, and gets a storage object of its own."""
        if self.blocks.settings.unshared or not self.blocks.targets[block].is_fully_featured:
            return False
        return start != 0 or self._converted(block, saved, size_bytes) < self.blocks.size_bytes(
            block
        )

    def _converted(self, block: int, saved: int, size_bytes: int) -> int:
        if not self._is_cast(block, saved):
            return size_bytes
        return size_bytes // _saved_width(saved) * self.blocks.dtype(block).itemsize

    def _untyped(self, block: int, saved: int, start: int, size_bytes: int) -> torch.UntypedStorage:
        whole: torch.UntypedStorage = self.blocks.bases[block].untyped_storage()
        if not self._is_slice(block, saved, start, size_bytes):
            return whole
        key = (block, start, size_bytes)
        if key not in self._slices:
            begin, end = (self._converted(block, saved, n) for n in (start, start + size_bytes))
            self._slices[key] = whole[begin:end]
        return self._slices[key]


def _saved_width(saved: int) -> int:
    return _native.DTYPES[saved][1]
