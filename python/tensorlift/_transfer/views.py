"""Makes the tensors and storages of a checkpoint out of its filled blocks.

A reference is one mention of a storage in the pickle. The core numbers them.
"""

import functools
from typing import Any

import torch

from .. import _native
from .._base.errors import CorruptError, UnsupportedError
from .._base.strides import Geometry, reach
from .._compat.queries import typed_storage
from .._devices.dtypes import TORCH_DTYPES
from .._devices.memory import on_storage
from .blocks import Blocks


class _NoStorage:
    """Takes the place of a storage on a device that has none, on its way to a rebuild function."""


class Views:
    def __init__(self, blocks: Blocks) -> None:
        self.blocks = blocks
        self._storages: dict[tuple[Any, ...], Any] = {}
        self._references: dict[int, int] = {}  # By the id of a value of `_storages`.
        self._slices: dict[tuple[int, int, int], torch.UntypedStorage] = {}
        self._without_storage: dict[tuple[int, Geometry], torch.Tensor] = {}
        self._claimed: set[int] = set()
        self._viewed: dict[int, int] = {}  # The block of each tensor made here, by its id.

    def storage(self, reference: int) -> Any:
        """What a persistent id loads as."""
        part = self.blocks.request.reference(reference)
        key = part.block, part.declared_dtype, part.start_bytes, part.size_bytes
        if key not in self._storages:
            value: Any = _NoStorage()
            if self.blocks.route(part.block).has_storage:
                dtype = TORCH_DTYPES[part.declared_dtype]
                if part.declared_dtype is part.saved_dtype and self._is_cast(part):
                    dtype = self.blocks.dtype(part.block)
                value = typed_storage(self._untyped(part), dtype)
            self._storages[key] = value
            self._references[id(value)] = reference
        return self._storages[key]

    def reference_of(self, storage: object) -> int | None:
        """None for a storage that is not one of this checkpoint's."""
        return self._references.get(id(storage))

    def label(self, value: object) -> str:
        """What a message calls a tensor or a storage of this checkpoint."""
        reference = self.reference_of(value)
        if reference is not None:
            return self.blocks.label(self.blocks.request.reference(reference).block)
        block = self._viewed.get(id(value))
        if block is None:
            block = self.blocks.block_of(value)
        return self.blocks.name if block is None else self.blocks.label(block)

    def plain(self, saved: _native.PlainTensor) -> torch.Tensor:
        blocks, block = self.blocks, self.blocks.request.reference(saved.reference).block
        if blocks.spec(block).shape is None or not blocks.route(block).has_storage:
            geometry = Geometry(saved.offset, saved.shape, saved.strides)
            return self.tensor(saved.reference, TORCH_DTYPES[saved.dtype], geometry)
        # It fills its block, as most do in a mapped file, and the core has checked its bounds.
        base = blocks.base(block)
        tensor = base.new_empty(0).set_(base.untyped_storage(), 0, saved.shape, saved.strides)
        self._viewed[id(tensor)] = block
        return tensor

    def tensor(self, reference: int, dtype: torch.dtype | None, geometry: Geometry) -> torch.Tensor:
        """A view of a reference. With no dtype, it has that of the storage's class."""
        part = self.blocks.request.reference(reference)
        if self._is_cast(part):
            dtype, width = self.blocks.dtype(part.block), part.saved_dtype.size_bytes
        else:
            dtype = dtype or TORCH_DTYPES[part.declared_dtype]
            width = dtype.itemsize
        if self._is_slice(part):
            tensor = self._on_storage(self._untyped(part), dtype, geometry)
        else:
            offset = max(geometry.offset + part.start_bytes // width, 0)
            in_block = Geometry(offset, geometry.shape, geometry.strides)
            tensor = self.of_block(part.block, dtype, in_block)
        self._viewed[id(tensor)] = part.block
        return tensor

    def of_block(self, block: int, dtype: torch.dtype, geometry: Geometry) -> torch.Tensor:
        base, route = self.blocks.base(block), self.blocks.route(block)
        if self.blocks.is_finished(block) and block not in self._claimed:
            self._claimed.add(block)
            if dtype == base.dtype and geometry == (0, base.shape, base.stride()):
                return base
        if route.has_storage:
            return self._on_storage(base.untyped_storage(), dtype, geometry)
        if dtype != base.dtype:
            raise UnsupportedError(
                f"{self.blocks.label(block)}: {route.device} cannot view {base.dtype} as {dtype}"
            )
        if (block, geometry) not in self._without_storage:  # Tied, even where a view is a copy.
            label = functools.partial(self.blocks.label, block)
            self._without_storage[block, geometry] = route.view(base, geometry, label)
        # Not a view to autograd, and with a version counter of its own.
        return self._without_storage[block, geometry].data

    def _on_storage(
        self, storage: torch.UntypedStorage, dtype: torch.dtype, geometry: Geometry
    ) -> torch.Tensor:
        # The core has checked the tensors it recognised; set_ would grow a storage for any other.
        end = geometry.offset + reach(geometry.shape, geometry.strides)
        if 0 not in geometry.shape and end * dtype.itemsize > storage.nbytes():
            raise CorruptError(f"{self.blocks.name}: a tensor reaches past the end of its storage")
        return on_storage(storage, dtype, geometry)

    def _is_cast(self, part: _native.BlockPart) -> bool:
        return self.blocks.spec(part.block).dtype is not part.saved_dtype

    def _is_slice(self, part: _native.BlockPart) -> bool:
        """Whether it is less than its block, and gets a storage object of its own."""
        if self.blocks.settings.unshared or not self.blocks.route(part.block).has_storage_slices:
            return False
        block_bytes = self.blocks.spec(part.block).size_bytes
        return part.start_bytes != 0 or self._after_cast(part, part.size_bytes) < block_bytes

    def _after_cast(self, part: _native.BlockPart, size_bytes: int) -> int:
        if not self._is_cast(part):
            return size_bytes
        return size_bytes // part.saved_dtype.size_bytes * self.blocks.dtype(part.block).itemsize

    def _untyped(self, part: _native.BlockPart) -> torch.UntypedStorage:
        whole: torch.UntypedStorage = self.blocks.base(part.block).untyped_storage()
        if not self._is_slice(part):
            return whole
        key = part.block, part.start_bytes, part.size_bytes
        if key not in self._slices:
            begin = self._after_cast(part, part.start_bytes)
            end = self._after_cast(part, part.start_bytes + part.size_bytes)
            self._slices[key] = whole[begin:end]
        return self._slices[key]
