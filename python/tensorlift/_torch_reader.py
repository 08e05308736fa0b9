"""Reads named tensors into torch, for safe_open."""

from collections.abc import Callable
from typing import Any

import torch

from . import _devices, _native
from ._devices import DeviceLike
from ._pipeline import build_safely, load_blocks
from ._placement import Placement
from ._progress import Meter
from ._safe import AllowList
from ._settings import Settings
from ._slicing import narrow, views_of
from ._targets import Route
from ._units import tensor_subject
from ._views import upload


class TorchReader:
    def __init__(
        self, checkpoint: _native.Checkpoint, device: DeviceLike, settings: Settings
    ) -> None:
        self._checkpoint = checkpoint
        self._settings = settings
        self._placement = Placement(checkpoint, _devices.spell(device))
        self._target = self._placement.target(_devices.spell(device))

    def read(self, names: list[str], meter: Meter) -> list[Any]:
        return self._read(self._checkpoint, names, self._placement, meter)

    def read_part(self, name: str, index: Any) -> Any:
        (view,) = views_of(self._checkpoint, [name])
        if view is None:
            return self.read([name], Meter())[0][index].clone()
        view, rest = narrow(view, index)
        sliced = self._checkpoint.slices([view])
        if rest is None:
            return self._read(sliced, [name], self._placement, Meter())[0]
        # On the CPU, because not every device can index.
        part = self._read(sliced, [name], Placement(sliced, "cpu"), Meter())[0][rest]
        if self._target.route is Route.HOST:
            return part
        return upload(part, self._target, lambda: f"{sliced.name}: {tensor_subject(name)}")

    def _read(
        self, checkpoint: _native.Checkpoint, names: list[str], placement: Placement, meter: Meter
    ) -> list[Any]:
        request = _native.Request.tensors(checkpoint, names)
        allowed = AllowList(checkpoint.name, request, can_be_trusted=False)
        blocks = load_blocks(checkpoint.name, request, placement, self._settings, meter)
        return [
            tensor.detach()
            if isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad
            else tensor
            for tensor in build_safely(blocks, placement, allowed)
        ]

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
