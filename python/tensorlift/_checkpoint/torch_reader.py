"""Reads named tensors into torch, for safe_open."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._base.errors import tensor_label
from .._base.overflow import warn_of_overflow
from .._base.progress import ProgressMeter
from .._base.settings import Settings
from .._devices.dtypes import TORCH_DTYPES
from .._devices.failures import TRANSFER_ERRORS
from .._devices.names import DeviceLike, spell_device
from .._devices.route import Route
from .._devices.routes import HOST, DirectRoute
from .._io.slicing import narrow, slices_of
from .._objects.build import build_safely
from .._objects.safe import AllowList
from .._transfer.loading import load_blocks
from .._transfer.placement import Placement


class TorchReader:
    def __init__(
        self,
        checkpoint: _native.Checkpoint,
        device: DeviceLike,
        settings: Settings,
        cpu_route: Route = HOST,
    ) -> None:
        self._checkpoint, self._settings, self._cpu_route = checkpoint, settings, cpu_route
        self._placement = Placement(checkpoint, spell_device(device), cpu_route=cpu_route)
        self._route = route = self._placement.route(spell_device(device))
        self._direct = route if isinstance(route, DirectRoute) else None
        self._plain = _native.PlainReader(
            checkpoint, settings.cast, settings.host_budget, settings.verify
        )
        self._empties: dict[_native.DType, torch.Tensor] = {}

    def read_one(self, name: str) -> Any:
        tensor = self._read_plain(name)
        return self.read([name], ProgressMeter())[0] if tensor is None else tensor

    def _read_plain(self, name: str) -> torch.Tensor | None:
        """The usual tensor, in two calls of the core. None leaves it, and any error, to `read`."""
        route = self._direct
        found = None if route is None else self._plain.find(name)
        if route is None or found is None or route.maps(found.size_bytes):
            return None
        dtype, shape, device = found.dtype, found.shape, route.device
        try:
            if (empty := self._empties.get(dtype)) is None:
                if TORCH_DTYPES[dtype] is None:
                    return None
                empty = torch.empty(0, dtype=TORCH_DTYPES[dtype], device=device)
            # torch parses `new_empty` sooner than `empty`.
            tensor = empty.new_empty(*shape) if shape else empty.new_empty(())
        except TRANSFER_ERRORS:
            return None
        if type(tensor) is not torch.Tensor or tensor.device != device:  # A torch mode is at work.
            return None
        self._empties[dtype] = empty
        if self._plain.fill(found, route.engine_device(), tensor.data_ptr()):
            warn_of_overflow(self._checkpoint.name, [name], dtype)
        return tensor

    def read(self, names: list[str], meter: ProgressMeter) -> list[Any]:
        return self._read(self._checkpoint, names, self._placement, meter)

    def read_part(self, name: str, index: Any) -> Any:
        if index is ... and (whole := self._read_plain(name)) is not None:  # As transformers asks.
            return whole
        (view,) = slices_of(self._checkpoint, [name])
        if view is None:
            return self.read([name], ProgressMeter())[0][index].clone()
        view, rest = narrow(view, index)
        sliced = self._checkpoint.slices([view])
        if rest is None:
            return self._read(sliced, [name], self._placement, ProgressMeter())[0]
        # On the CPU, because not every device can index.
        on_cpu = Placement(sliced, "cpu", cpu_route=self._cpu_route)
        part = self._read(sliced, [name], on_cpu, ProgressMeter())[0][rest]
        if self._route.is_cpu:
            return part
        return self._route.upload(part, lambda: f"{sliced.name}: {tensor_label(name)}")

    def _read(
        self,
        checkpoint: _native.Checkpoint,
        names: list[str],
        placement: Placement,
        meter: ProgressMeter,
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

    def for_another_thread(self) -> Callable[[list[str], ProgressMeter], list[Any]] | None:
        take_over = self._route.carry_over()
        if take_over is None:
            return None

        def read_there(names: list[str], meter: ProgressMeter) -> list[Any]:
            take_over()
            return self.read(names, meter)

        return read_there
