"""A streamed weight, and how it gets to the device."""

import functools
import math
from collections.abc import Sequence

import torch

from ..._base.errors import warn
from ..._base.progress import ProgressMeter
from ..._devices import streams
from ..._devices.failures import TRANSFER_ERRORS, device_failure
from ..._devices.memory import lasting_scratch_like
from ..._devices.names import CPU
from ..._transfer.assignments import guard_assignments
from ..._transfer.copy_out import copy_out
from ..._transfer.lazy import Lazy
from ..._transfer.moves import to_device
from ..._transfer.recipes import Lent, Recipe, Root
from ..._transfer.storage_groups import StorageGroup
from ..swap import plain_mode
from .stored import SOLE_NAME, Origin, Stored
from .supply import Supply

# Starting one more read takes about as long as reading this much.
_BYTES_PER_READ = 256 << 10


class Weight(Root):
    def __init__(self, stored: Stored) -> None:
        self.stored, self.supply, self.lender = stored, stored.supply, stored.supply.window
        self.twin, self.size_bytes, self.number = stored.twin, stored.size_bytes, stored.number
        self.is_on_host = stored.is_on_host

    @classmethod
    def of_tensor(cls, supply: Supply, label: str, home: torch.Tensor) -> "Weight":
        """Nothing else may write to `home`, a contiguous CPU tensor."""
        twin = torch.empty(home.shape, dtype=home.dtype, device="meta")
        return cls(Stored(supply, Origin.of_tensor(home), SOLE_NAME, twin, label))

    @classmethod
    def of_copy(
        cls, supply: Supply, label: str, values: torch.Tensor, twin: torch.Tensor
    ) -> "Weight":
        """Values on a device are laid out as `twin` is. Those on the CPU are cast and broadcast."""
        with plain_mode():
            home = lasting_scratch_like(twin)
            if values.is_cpu:
                home.copy_(values)
            else:
                group = StorageGroup.of_tensor(label, values)
                copy_out([group], [home], supply.settings, ProgressMeter())
            return cls.of_tensor(supply, label, home)

    def as_tensor(self) -> Lazy:
        guard_assignments()
        with plain_mode():
            return Lazy.of(Recipe.of(self, spills=True), self.supply.route.device)

    def sibling(self, values: torch.Tensor, twin: torch.Tensor, replaces: bool) -> "Weight":
        weight = Weight.of_copy(self.supply, self.stored.label, values, twin)
        if replaces:
            weight.number = weight.stored.number = self.number
            weight.stored.is_cached = self.stored.is_cached
        return weight

    def warn_of_staying(self) -> None:
        if not self.supply.has_warned:
            self.supply.has_warned = True
            warn(
                f"{self.stored.label} is changed, or its memory is asked for, so it stays on the "
                "device from now on, outside the budget; any others will do so without a warning"
            )

    def loan(self) -> "Weight":
        self.stored.was_used_whole = True
        return self

    def is_wanted(self) -> bool:
        return self.stored.is_used_whole()

    def make(self, lent: Lent) -> torch.Tensor:
        return lent[self]

    def take(self, lent: Lent) -> torch.Tensor:
        self.supply.window.give_up(self)
        return lent[self]

    def on_host(self) -> torch.Tensor:
        home = self.stored.origin.home
        return self.copy_to_host() if home is None else home

    def copy_to_host(self) -> torch.Tensor:
        with plain_mode():
            return self.stored.fill(lasting_scratch_like(self.twin))

    def read(self) -> torch.Tensor:
        stored, route, stage = self.stored, self.supply.route, self.supply.stage
        stored.origin.check_unchanged()
        with plain_mode():
            if stored.is_cached:
                return self._from_cache()
            if stage is None or not stored.is_wanted():
                return stored.fill(stored.allocate(self.twin.shape, route.device))
            staged: dict[Stored, torch.Tensor] = {}
            label = functools.partial(str, stored.label)
            return stage.lend([stored], staged, lambda: route.upload(staged[stored], label))

    def _from_cache(self) -> torch.Tensor:
        stored, supply, device = self.stored, self.supply, self.supply.route.device
        arena, cached, _ = stored.cache()
        if not arena.is_registered:
            named = [(stored.name, cached)]
            return to_device(named, supply.route, None, supply.settings, ProgressMeter())[0][1]
        data = stored.allocate(self.twin.shape, device)
        try:
            return streams.upload_pinned(data, cached)
        except TRANSFER_ERRORS as error:
            raise device_failure(stored.label, device, error) from error

    def row_count(self) -> int:
        return len(self.twin)

    def rows(self, runs: Sequence[range]) -> "Rows | None":
        rows = Rows(self.stored, runs)
        is_cheaper = 2 * (rows.size_bytes + len(runs) * _BYTES_PER_READ) <= self.size_bytes
        if not is_cheaper or runs[-1].stop > len(self.twin):
            return None
        self.stored.was_indexed = True
        return rows


class Rows:
    """Some rows of a weight, end to end. They are neither foreseen nor held after their use."""

    number = None

    def __init__(self, stored: Stored, runs: Sequence[range]) -> None:
        self._stored, self._runs, self.lender = stored, runs, stored.supply.window
        self.is_on_host = stored.is_on_host
        self._shape = (sum(map(len, runs)), *stored.twin.shape[1:])
        self.size_bytes = math.prod(self._shape) * stored.twin.itemsize

    def is_wanted(self) -> bool:
        return False

    def read(self) -> torch.Tensor:
        stored, route, runs = self._stored, self._stored.supply.route, self._runs
        stored.origin.check_unchanged()
        with plain_mode():
            # Many small parts are sooner put together on the CPU.
            is_small = self.size_bytes <= stored.supply.settings.host_budget // 8
            is_direct = len(runs) == 1 or (route.copies_pieces and not is_small)
            rows = stored.allocate(self._shape, route.device if is_direct else CPU)
            start = 0
            for run in runs:
                stored.fill_rows(rows if len(runs) == 1 else rows.narrow(0, start, len(run)), run)
                start += len(run)
            return rows if is_direct or route.is_cpu else route.upload(rows, lambda: stored.label)


def weight_of(tensor: torch.Tensor, supply: Supply) -> Weight | None:
    """The one that the tensor's values come from, if they are streamed by that supply."""
    root = tensor.recipe.cell.source.root if isinstance(tensor, Lazy) else None
    return root if isinstance(root, Weight) and root.supply is supply else None


def expect(supply: Supply, weights: Sequence[Weight]) -> None:
    """Gives the first guess of their order."""
    supply.window.expect(weights)
    if supply.stage is not None:
        supply.stage.expect([weight.stored for weight in weights if weight.stored.is_wanted()])
