"""A streamed weight: where it lies in its file, and how it gets to the device."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch

from ... import _native
from ..._base.errors import tensor_label, warn
from ..._base.platform import system
from ..._base.progress import ProgressMeter
from ..._base.settings import Settings
from ..._checkpoint.fill import fill_tensors
from ..._devices.failures import TRANSFER_ERRORS, device_failure
from ..._devices.memory import on_buffer, scratch_like
from ..._devices.route import Route
from ..._io.slicing import narrow, slices_of
from ..._transfer.moves import to_device
from ..._transfer.recipes import Lent, Source
from ..swap import plain_mode
from .window import Window

# Starting one more read takes about as long as reading this much.
_BYTES_PER_READ = 256 << 10


@dataclasses.dataclass
class Supply:
    """What the weights of one model share."""

    checkpoint: _native.Checkpoint
    route: Route
    settings: Settings
    window: Window
    guard: object  # Where the system allows, makes a writer of the files wait for a copy of them.
    read_bytes: int = 0
    has_warned: bool = False


class Weight(Source):
    is_whole = True

    def __init__(
        self, supply: Supply, name: str, twin: torch.Tensor, is_cached: bool, owner_id: int
    ) -> None:
        super().__init__()
        self.supply, self.name, self.twin, self.size_bytes = supply, name, twin, twin.nbytes
        self.lender = supply.window
        self.is_cached, self.owner_id = is_cached, owner_id
        self.cached: torch.Tensor | None = None
        self._is_verified = self._was_indexed = self._was_used_whole = False

    def loan(self) -> "Weight":
        self._was_used_whole = True
        return self

    def is_wanted(self) -> bool:
        return self.kept is None and (self._was_used_whole or not self._was_indexed)

    def keep(self) -> None:
        if self.kept is None and not self.supply.has_warned:
            self.supply.has_warned = True
            warn(
                f"{self.supply.checkpoint.name}: {tensor_label(self.name)} is changed, or its "
                "memory is asked for, so it stays on the device from now on, outside the budget; "
                "stats() counts any others"
            )
        super().keep()

    def make(self, lent: Lent) -> torch.Tensor:
        return lent[self]

    def make_on_host(self) -> torch.Tensor:
        with plain_mode():
            (copy,) = scratch_like([self.twin])
            return self._fill(copy)

    def read(self) -> torch.Tensor:
        supply = self.supply
        with plain_mode():
            if not self.is_cached:
                return self._fill(self.allocate(self.twin.shape, supply.route.device))
            if self.cached is None:
                self.cached = self._fill(self.allocate(self.twin.shape, torch.device("cpu")))
            named = [(self.name, self.cached)]
            return to_device(named, supply.route, None, supply.settings, ProgressMeter())[0][1]

    def row_count(self) -> int:
        return len(self.twin)

    def rows(self, runs: Sequence[range]) -> "Rows | None":
        if self.is_cached or self.lender.holds(self) or runs[-1].stop > len(self.twin):
            return None
        rows = Rows(self, runs)
        if 2 * (rows.size_bytes + len(runs) * _BYTES_PER_READ) > self.size_bytes:
            return None
        self._was_indexed = True
        return rows

    def allocate(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        try:
            if device.type == "cpu":  # The heap would keep much of what passes through it.
                size_bytes = math.prod(shape) * self.twin.itemsize
                memory = system.private_memory(size_bytes)
                return on_buffer(memory, 0, self.twin.dtype, size_bytes).view(*shape)
            return torch.empty(shape, dtype=self.twin.dtype, device=device)
        except TRANSFER_ERRORS as error:
            label = f"{self.supply.checkpoint.name}: {tensor_label(self.name)}"
            raise device_failure(label, device, error) from error

    @functools.cached_property
    def view(self) -> _native.Slice:
        (view,) = slices_of(self.supply.checkpoint, [self.name])
        assert view is not None  # Only dense weights are streamed.
        return view

    def _fill(self, tensor: torch.Tensor) -> torch.Tensor:
        supply, is_first = self.supply, not self._is_verified
        settings = dataclasses.replace(supply.settings, verify=supply.settings.verify and is_first)
        fill_tensors(
            supply.checkpoint, [(self.name, tensor)], settings, ProgressMeter(), warns=is_first
        )
        self._is_verified = True
        supply.read_bytes += self.size_bytes
        return tensor


class Rows:
    """Some rows of a weight, end to end."""

    is_whole = False

    def __init__(self, weight: Weight, runs: Sequence[range]) -> None:
        self._weight, self._runs, self.lender = weight, runs, weight.lender
        self._shape = (sum(map(len, runs)), *weight.twin.shape[1:])
        self.size_bytes = math.prod(self._shape) * weight.twin.itemsize

    def is_wanted(self) -> bool:
        return False

    def read(self) -> torch.Tensor:
        weight, supply = self._weight, self._weight.supply
        with plain_mode():
            if len(self._runs) == 1:
                return self._fill(weight.allocate(self._shape, supply.route.device), self._runs[0])
            # On the CPU, since not every device can be written in parts.
            rows = weight.allocate(self._shape, torch.device("cpu"))
            for part, run in zip(
                rows.split([len(run) for run in self._runs]), self._runs, strict=True
            ):
                self._fill(part, run)
            if supply.route.is_cpu:
                return rows
            return supply.route.upload(rows, functools.partial(tensor_label, weight.name))

    def _fill(self, tensor: torch.Tensor, run: range) -> torch.Tensor:
        weight, supply = self._weight, self._weight.supply
        view, _ = narrow(weight.view, slice(run.start, run.stop))
        named = [(weight.name, tensor)]
        fill_tensors(supply.checkpoint.slices([view]), named, supply.settings, ProgressMeter())
        supply.read_bytes += tensor.nbytes
        return tensor
