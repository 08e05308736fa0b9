"""CPU tensors whose values are still in their checkpoint."""

import functools
from typing import Any

import torch

from ... import _native
from ..._base.progress import ProgressMeter
from ..._base.settings import Settings
from ..._checkpoint.fill import fill_tensors
from ..._checkpoint.torch_reader import TorchReader
from ..._devices.dtypes import TORCH_DTYPES
from ..._devices.memory import lasting_scratch_like
from ..._devices.names import CPU
from ..._modules.streaming.eligibility import LEAST_STREAMED_BYTES
from ..._modules.swap import plain_mode
from ..._transfer.lazy import Lazy
from ..._transfer.recipes import Cast, Held, Lent, Recipe, Root, Source


class Unread(Root):
    """Each use reads it anew, into a temporary file."""

    def __init__(
        self,
        checkpoint: _native.Checkpoint,
        entry: _native.TensorInfo,
        twin: torch.Tensor,
        settings: Settings,
    ) -> None:
        self.checkpoint, self.entry, self.twin, self._settings = checkpoint, entry, twin, settings

    def loan(self) -> None:
        return None

    def make(self, lent: Lent) -> torch.Tensor:
        return self.on_host()

    def on_host(self) -> torch.Tensor:
        with plain_mode():
            values = lasting_scratch_like(self.twin)
            named = [(self.entry.name, values)]
            fill_tensors(self.checkpoint, named, self._settings, ProgressMeter())
        return values

    def sibling(self, values: torch.Tensor, twin: torch.Tensor, replaces: bool) -> Source:
        with plain_mode():
            return Held(lasting_scratch_like(twin).copy_(values))

    def warn_of_staying(self) -> None:
        """It has no budget to exceed."""


def is_unread(tensor: object) -> bool:
    return isinstance(tensor, Lazy) and isinstance(tensor.recipe.cell.source.root, Unread)


def as_in_file(tensor: torch.Tensor) -> Unread | None:
    """Its source, if the engine can give its values: those of the file, cast once at most."""
    if not isinstance(tensor, Lazy) or not tensor.is_contiguous():
        return None
    values = tensor.recipe.now()
    while isinstance(values.source, Cast) and not values.steps:
        root = values.source.root
        if root is None or values.source.twin.dtype not in (tensor.dtype, root.twin.dtype):
            return None
        values = values.source.original
    return values.source if isinstance(values.source, Unread) and not values.steps else None


class UnreadReader(TorchReader):
    """It reads only the small tensors."""

    def __init__(self, checkpoint: _native.Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, "cpu", settings)
        self._unread_of = functools.partial(Unread, checkpoint, settings=settings)
        self.entries = {entry.name: entry for entry in checkpoint.tensors()}

    def read_one(self, name: str) -> Any:
        lazy = self._unread(name)
        return super().read_one(name) if lazy is None else lazy

    def read(self, names: list[str], meter: ProgressMeter) -> list[Any]:
        found = {name: self._unread(name) for name in names}
        rest = [name for name, lazy in found.items() if lazy is None]
        found.update(zip(rest, super().read(rest, meter), strict=True))
        return [found[name] for name in names]

    def read_part(self, name: str, index: Any) -> Any:
        lazy = self._unread(name) if index is ... or index == slice(None) else None
        return super().read_part(name, index) if lazy is None else lazy

    def for_another_thread(self) -> None:
        return None

    def _unread(self, name: str) -> Lazy | None:
        entry = self.entries.get(name)
        if entry is None or entry.dtype is None or entry.shape is None:
            return None
        if (dtype := TORCH_DTYPES[entry.dtype]) is None:
            return None
        with plain_mode():
            twin = torch.empty(entry.shape, dtype=dtype, device="meta")
            if twin.nbytes < LEAST_STREAMED_BYTES:
                return None
            return Lazy.of(Recipe.of(self._unread_of(entry, twin)), CPU)
