"""Where a streamed weight's values lie while they are off the device, and how they are read."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ... import _native
from ..._base.errors import CorruptError, DeviceError
from ..._base.progress import ProgressMeter
from ..._checkpoint.fill import fill_tensors
from ..._devices.dtypes import core_dtype
from ..._devices.failures import TRANSFER_ERRORS, device_failure
from ..._devices.memory import like_on_buffer, on_buffer
from ..._devices.names import CPU, is_nvidia
from ..._io.slicing import narrow, slices_of
from ..._transfer.host_memory import Arena
from ..swap import plain_mode
from .supply import Supply

SOLE_NAME = "weight"  # Of the tensor in an origin that is not a file.
_PAGE_BYTES = 4096
_TORCHS_ALIGNMENT = 64  # With less, a kernel may add in another order.
_numbers = itertools.count()


@dataclasses.dataclass
class Origin:
    checkpoint: _native.Checkpoint
    home: torch.Tensor | None = None  # The CPU tensor that the checkpoint reads, if not a file.
    # Where the system allows, makes a writer of the files wait for a copy of them. Without that,
    # to save a model over the file that it is streamed from would destroy it.
    guard: object = None

    @classmethod
    def of_tensor(cls, home: torch.Tensor) -> "Origin":
        """Nothing else may write to `home`, which is contiguous."""
        spec = _native.ArraySpec(SOLE_NAME, core_dtype(home.dtype), home.shape)
        array = _native.HostArray(spec, home.data_ptr(), None)
        return cls(_native.open_arrays([array], None, "a streamed weight"), home)

    def check_unchanged(self) -> None:
        """Without a guard, each read does that."""
        if self.guard is not None and self.checkpoint.has_changed():
            raise CorruptError(
                f"{self.checkpoint.name}: the file changed while weights were streamed from it; "
                "close() the stream and call stream_weights again, or load the model anew"
            )


class _Cache(NamedTuple):
    arena: Arena
    values: torch.Tensor
    origin: Origin


class Stored:
    def __init__(
        self, supply: Supply, origin: Origin, name: str, twin: torch.Tensor, label: str
    ) -> None:
        self.supply, self.origin, self.name, self.twin = supply, origin, name, twin
        self.size_bytes, self.label = twin.nbytes, label
        self.file_offset, self.is_on_host = 0, origin.home is not None
        self._cache: _Cache | None = None
        self.number: int | None = next(_numbers)
        self.is_cached = self.was_indexed = self.was_used_whole = self._is_verified = False

    def set_cached(self, is_cached: bool) -> None:
        self.is_cached, self._cache = is_cached, self._cache if is_cached else None

    def cache(self) -> _Cache:
        """The first call reads the values."""
        if (cache := self._cache) is None:
            arena, device = Arena(self.size_bytes), self.supply.route.device
            values = self.fill(like_on_buffer(self.twin, arena.memory, 0))
            if is_nvidia(device):
                with contextlib.suppress(DeviceError):  # Unpinned, it is only slower.
                    arena.register(device)
            cache = self._cache = _Cache(arena, values, Origin.of_tensor(values))
        return cache

    def is_used_whole(self) -> bool:
        return self.was_used_whole or not self.was_indexed

    def is_wanted(self) -> bool:
        """In the supply's stage. One that is too large for it goes straight to the device."""
        stage = self.supply.stage
        fits = stage is not None and self.size_bytes <= stage.capacity_bytes
        return fits and self.is_used_whole() and not self.is_cached

    def read(self) -> torch.Tensor:
        with plain_mode():
            return self.fill(self.allocate(self.twin.shape, CPU))

    def allocate(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        try:
            if device.type == "cpu":
                return self._on_own_pages(shape)
            return torch.empty(shape, dtype=self.twin.dtype, device=device)
        except TRANSFER_ERRORS as error:
            raise device_failure(self.label, device, error) from error

    def _on_own_pages(self, shape: Sequence[int]) -> torch.Tensor:
        """Aligned as in the file, the disk can fill it by itself."""
        lead = 0 if self.file_offset % _TORCHS_ALIGNMENT else self.file_offset % _PAGE_BYTES
        size_bytes = math.prod(shape) * self.twin.itemsize
        memory = self.supply.pages.take(lead + size_bytes)
        return on_buffer(memory, lead, self.twin.dtype, size_bytes).view(*shape)

    def fill(self, tensor: torch.Tensor) -> torch.Tensor:
        supply, is_first = self.supply, not self._is_verified
        settings = dataclasses.replace(supply.settings, verify=supply.settings.verify and is_first)
        named = [(self.name, tensor)]
        fill_tensors(self.origin.checkpoint, named, settings, ProgressMeter(), warns=is_first)
        self._is_verified = True
        supply.tally.read_bytes += self.size_bytes
        return tensor

    def fill_rows(self, tensor: torch.Tensor, rows: range) -> None:
        origin, name = (
            (self.cache().origin, SOLE_NAME) if self.is_cached else (self.origin, self.name)
        )
        (whole,) = slices_of(origin.checkpoint, [name])
        assert whole is not None  # Only dense weights are streamed.
        sliced = origin.checkpoint.slices([narrow(whole, slice(rows.start, rows.stop))[0]])
        fill_tensors(sliced, [(name, tensor)], self.supply.settings, ProgressMeter())
        self.supply.tally.read_bytes += 0 if self.is_cached else tensor.nbytes
