"""Reads named tensors into torch, for safe_open."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from . import _devices, _native
from ._blocks import DTYPES, HOST
from ._devices import DeviceLike
from ._pipeline import build_safely, load_blocks
from ._placement import Placement
from ._progress import Meter
from ._safe import AllowList
from ._settings import Settings
from ._slicing import rows_for
from ._targets import Route
from ._views import Views, upload


class TorchReader:
    def __init__(
        self, checkpoint: _native.Checkpoint, device: DeviceLike, settings: Settings
    ) -> None:
        self._checkpoint = checkpoint
        self._settings = settings
        self._placement = Placement(checkpoint, _devices.spell(device))
        self._target = self._placement.target(_devices.spell(device))

    def read(self, names: list[str], meter: Meter) -> list[Any]:
        name = self._checkpoint.name
        request = _native.Request.tensors(self._checkpoint, names)
        allowed = AllowList(name, request, can_be_trusted=False)
        blocks = load_blocks(name, request, self._placement, self._settings, meter)
        return [
            tensor.detach()
            if isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad
            else tensor
            for tensor in build_safely(blocks, self._placement, allowed)
        ]

    def read_part(self, name: str, index: Any) -> Any:
        request, (fields,) = _native.Request.arrays(self._checkpoint, [name])
        if fields is None:
            return self.read([name], Meter())[0][index].clone()
        reference, dtype, offset, shape, strides, _ = fields
        rows = rows_for(shape, strides, index)
        settings = dataclasses.replace(self._settings, window=rows.window)
        blocks = load_blocks(self._checkpoint.name, request, self._placement, settings, Meter())
        has_views = self._target.route is not Route.WHOLE
        if not has_views:  # Index the file mapping, and upload the result.
            blocks.targets = [HOST]
        whole = Views(blocks).tensor(
            reference, DTYPES[dtype], offset + rows.skipped, rows.shape, strides
        )
        part = whole[rows.subscript]
        if not has_views:
            return upload(part, self._target, lambda: blocks.subject(0))
        if part.shape == whole.shape:
            return part
        return part.clone(memory_format=torch.contiguous_format)

    def for_another_thread(self) -> Callable[[list[str], Meter], list[Any]] | None:
        if self._target.route is Route.HOST:
            return self.read
        if self._target.route is not Route.CUDA:
            return None  # Other back ends keep per-thread state that cannot be carried over.
        # torch's allocator ties memory to the stream that was current when it was allocated.
        stream = torch.cuda.current_stream(self._target.device)

        def read_on_stream(names: list[str], meter: Meter) -> list[Any]:
            with torch.cuda.stream(stream):
                return self.read(names, meter)

        return read_on_stream
