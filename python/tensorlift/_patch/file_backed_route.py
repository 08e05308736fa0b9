"""The route of a patched load to the CPU, whose tensors own their data and take little RAM."""

from collections.abc import Sequence

import torch

from .. import _native
from .._devices.route import Allocation, Labels, map_blocks
from .._devices.routes import HOST, PrivateCopyRoute
from . import file_backed, scratch_tensors, state


class FileBackedRoute(PrivateCopyRoute):
    """For one checkpoint: RAM if it fits the host budget, and else temporary files.

    With `is_lazy`, the caller asked for mappings of the file itself, and so for no checksums.
    """

    def __init__(self, checkpoint: _native.Checkpoint, is_lazy: bool) -> None:
        # A model on the CPU must not wait for the disk, as one on its way to a device may.
        super().__init__(detaches=not state.options.spares_ram)
        self.verifies_mapped = False
        self._is_lazy = is_lazy
        self._mappings: dict[int, _native.Memory | None] = {}
        self._is_large = _native.storage_bytes(checkpoint) > state.options.settings.host_budget

    def maps(self, size_bytes: int) -> bool:
        return self._is_lazy or (self._is_large and super().maps(size_bytes))

    def map(
        self, request: _native.Request, specs: dict[int, _native.BlockSpec]
    ) -> dict[int, torch.Tensor]:
        bases = map_blocks(request, specs, self._mappings) if self._is_lazy else {}
        for base in bases.values():
            file_backed.mark(base.untyped_storage())
        return bases

    def allocate(self, specs: Sequence[_native.BlockSpec], labels: Labels) -> Allocation:
        return super().allocate(specs, labels) if self._is_large else HOST.allocate(specs, labels)

    def new_memory(self, size_bytes: int) -> tuple[_native.Scratch, object]:
        return scratch_tensors.new_memory(size_bytes)

    def on_memory(self, buffer: object, offset: int, spec: _native.BlockSpec) -> torch.Tensor:
        base = super().on_memory(buffer, offset, spec)
        file_backed.mark(base.untyped_storage())
        return base
