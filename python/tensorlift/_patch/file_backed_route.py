"""The route of a patched load to the CPU, whose tensors the kernel can reclaim."""

import functools
import mmap
import weakref
from collections.abc import Sequence

import torch

from .. import _native
from .._base.errors import Error
from .._devices.dtypes import ALLOCATED_DTYPES
from .._devices.memory import on_buffer
from .._devices.names import CPU
from .._devices.route import Allocation, Labels, labels_at, map_blocks
from .._devices.routes import HostRoute
from . import file_backed

# A mapped checkpoint holds two descriptors and a thread, and a data set can have many files.
_MOST_MAPPED = 128
_mapped: "weakref.WeakSet[FileBackedRoute]" = weakref.WeakSet()


class FileBackedRoute(HostRoute):
    """For one checkpoint: blocks are mapped where they lie, or else go to temporary files."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, checkpoint: _native.Checkpoint, is_lazy: bool) -> None:
        super().__init__(CPU)
        self.verifies_mapped = not is_lazy
        self._checkpoint = checkpoint
        self._is_lazy = is_lazy  # The caller asked for a mapping, and so for no checksums.
        self._mappings: dict[int, _native.Memory | None] = {}
        self._spare_mappings: dict[int, _native.Memory | None] = {}
        self._used_spares: set[tuple[int, int]] = set()

    @functools.cached_property
    def _may_map(self) -> bool:
        """A file that could be rewritten unnoticed would change, or kill, its tensors."""
        if self._is_lazy:
            return True
        return len(_mapped) < _MOST_MAPPED and self._checkpoint.preserve() is not None

    def maps(self, size_bytes: int) -> bool:
        return size_bytes > mmap.PAGESIZE

    def map(
        self, request: _native.Request, specs: dict[int, _native.BlockSpec]
    ) -> dict[int, torch.Tensor]:
        bases = map_blocks(request, specs, self._mappings) if self._may_map else {}
        for block, base in bases.items():
            again = functools.partial(self._map_again, request, block, specs[block].size_bytes)
            file_backed.mark_mapped(base, again)
            _mapped.add(self)
        return bases

    def allocate(self, specs: Sequence[_native.BlockSpec], labels: Labels) -> Allocation:
        large = {spec for spec in set(specs) if spec.size_bytes >= file_backed.LARGE_BYTES}
        if not large:
            return super().allocate(specs, labels)
        small = [at for at, spec in enumerate(specs) if spec not in large]
        in_ram = super().allocate([specs[at] for at in small], labels_at(labels, small))
        allocated = zip(in_ram.bases, in_ram.finished, strict=True)
        pairs = [(_in_file(spec), None) if spec in large else next(allocated) for spec in specs]
        return Allocation([base for base, _ in pairs], [finished for _, finished in pairs])

    def _map_again(
        self, request: _native.Request, block: int, size_bytes: int
    ) -> torch.UntypedStorage | None:
        try:
            (place,) = request.map([block], self._spare_mappings)
        except Error:  # The file has been rewritten.
            return None
        if place is None or (key := (id(place.memory), place.offset)) in self._used_spares:
            return None
        self._used_spares.add(key)
        return on_buffer(place.memory, place.offset, torch.uint8, size_bytes).untyped_storage()


def _in_file(spec: _native.BlockSpec) -> torch.Tensor:
    count = -(-spec.size_bytes // spec.dtype.size_bytes)
    return file_backed.zeros([count], ALLOCATED_DTYPES[spec.dtype])
