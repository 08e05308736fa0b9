"""Under a device budget, a load to the device leaves the large tensors in temporary files.

A checkpoint is mostly copied into a model, and must not take that model's room meanwhile.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _native
from .._base.progress import ProgressMeter
from .._base.settings import Settings
from .._base.strides import Geometry
from .._checkpoint.torch_reader import TorchReader
from .._devices.route import Allocation, Buffers, Labels, Route
from .._devices.routes import HOST, PrivateCopyRoute
from .._modules.streaming.eligibility import LEAST_STREAMED_BYTES
from .._modules.streaming.supply import Supply
from .._modules.streaming.weights import Weight
from .._transfer.blocks import Blocks
from . import state
from .streamed_moves import stand_in_for


class _StreamedRoute(Route):
    """For one load. Each block becomes a streamed weight, and its tensors views of that."""

    def __init__(self, supply: Supply) -> None:
        super().__init__(supply.route.device)
        self._supply = supply
        self._wholes: dict[int, torch.Tensor] = {}  # By the id of a base.

    @classmethod
    def serves(cls, device: torch.device) -> bool:
        return False

    @property
    def has_storage(self) -> bool:
        return False

    def allocate(self, specs: Sequence[_native.BlockSpec], labels: Labels) -> Allocation:
        return Allocation(PrivateCopyRoute(detaches=False).allocate(specs, labels).bases)

    def write(self, allocation: Allocation, labels: Labels) -> Buffers:
        return HOST.write(allocation, labels)

    def read(self, bases: list[torch.Tensor], labels: Labels) -> Buffers:
        return HOST.read(bases, labels)

    def view(
        self, base: torch.Tensor, geometry: Geometry, label: Callable[[], str]
    ) -> torch.Tensor:
        offset, shape, strides = geometry
        base.as_strided(shape, strides, offset)  # It checks the bounds.
        if id(base) not in self._wholes:
            home = base.view(shape if math.prod(shape) == base.numel() else -1)
            self._wholes[id(base)] = Weight.of_tensor(self._supply, label(), home).as_tensor()
        whole = self._wholes[id(base)]
        is_whole = (offset, tuple(shape), tuple(strides)) == (0, whole.shape, whole.stride())
        return whole if is_whole else whole.as_strided(shape, strides, offset)


def _may_be_weights(spec: _native.BlockSpec) -> bool:
    if spec.size_bytes < LEAST_STREAMED_BYTES:
        return False
    # Without a shape, it has several tensors, such as tied ones.
    return spec.dtype.is_cast_source if spec.shape is None else len(spec.shape) > 1


def divert(blocks: Blocks) -> list[int]:
    """Loads the blocks that are to be streamed, and gives the others."""
    budget, bare = state.options.budget, set(blocks.request.bare_blocks())
    by_supply: dict[Supply, list[int]] = {}
    rest = []
    for block in range(len(blocks)):
        pool = budget and budget.pool_of(blocks.route(block).device)
        if pool and block not in bare and _may_be_weights(blocks.spec(block)):
            by_supply.setdefault(pool.supply, []).append(block)
        else:
            rest.append(block)
    for supply, chosen in by_supply.items():
        blocks.load(chosen, by=_StreamedRoute(supply))
    return rest


class StreamedReader(TorchReader):
    """For safetensors' `safe_open` on a device. It reads to the CPU, and moves each result."""

    def __init__(
        self, checkpoint: _native.Checkpoint, route: Route, settings: Settings, cpu_route: Route
    ) -> None:
        super().__init__(checkpoint, "cpu", settings, cpu_route)
        self._target, self._name = route, checkpoint.name

    def read_one(self, name: str) -> Any:
        return self._moved(super().read_one(name))

    def read(self, names: list[str], meter: ProgressMeter) -> list[Any]:
        return list(map(self._moved, super().read(names, meter)))

    def read_part(self, name: str, index: Any) -> Any:
        return self._moved(super().read_part(name, index))

    def for_another_thread(self) -> None:
        return None

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu:
            return tensor
        lazy = stand_in_for(tensor, self._target.device, tensor.dtype)
        return self._target.upload(tensor, lambda: self._name) if lazy is None else lazy
