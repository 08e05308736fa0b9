"""Reads named tensors into torch, for safe_open."""

import mmap
from collections.abc import Callable
from typing import Any

import torch

from . import _devices, _native, _streams
from ._blocks import DTYPES
from ._devices import DeviceLike
from ._pipeline import build_safely, load_blocks
from ._placement import Placement
from ._progress import Meter
from ._safe import AllowList
from ._settings import Settings, plain_reader
from ._slicing import narrow, views_of
from ._targets import Route, open_cuda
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
        self._plain = plain_reader(checkpoint, settings)
        self._device = self._target.device
        self._cpu = _native.cpu_device() if self._target.route is Route.HOST else None
        self._models: dict[int, torch.Tensor] = {}  # torch parses `new_empty` sooner than `empty`.
        self._has_addresses = self._target.route in (Route.HOST, Route.CUDA)

    def read_one(self, name: str) -> Any:
        tensor = self._read_plain(name)
        return self.read([name], Meter())[0] if tensor is None else tensor

    def _read_plain(self, name: str) -> torch.Tensor | None:
        """The usual tensor, in two calls of the core. None leaves it, and any error, to `read`."""
        found = self._plain.find(name) if self._has_addresses else None
        if found is None:
            return None
        number, dtype_id, shape, size_bytes = found
        settings, device, dtype = self._settings, self._device, DTYPES[dtype_id]
        if dtype is None or (settings.backing and self._cpu and size_bytes > mmap.PAGESIZE):
            return None
        try:
            if (model := self._models.get(dtype_id)) is None:
                model = torch.empty(0, dtype=dtype, device=device)
            tensor = model.new_empty(*shape) if shape else model.new_empty(())
        except (RuntimeError, MemoryError):
            return None
        if type(tensor) is not torch.Tensor or tensor.device != device:  # A torch mode is at work.
            return None
        self._models[dtype_id] = model
        self._plain.fill(number, self._cpu or open_cuda(device), tensor.data_ptr())
        if settings.witness:
            settings.witness(device, size_bytes)
        return tensor

    def read(self, names: list[str], meter: Meter) -> list[Any]:
        return self._read(self._checkpoint, names, self._placement, meter)

    def read_part(self, name: str, index: Any) -> Any:
        if index is ... and (whole := self._read_plain(name)) is not None:  # As transformers asks.
            return whole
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
        if self._target.route not in (Route.CUDA, Route.STREAMS):
            return None  # Other back ends keep per-thread state that cannot be carried over.
        adopt_streams = _streams.carry_over([self._device])

        def read_on_stream(names: list[str], meter: Meter) -> list[Any]:
            adopt_streams()
            return self.read(names, meter)

        return read_on_stream
