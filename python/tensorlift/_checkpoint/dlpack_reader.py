"""Reads named tensors into memory that any library takes through DLPack. Needs no torch."""

from collections.abc import Callable
from typing import Any

from .. import _native
from .._base.errors import ArgumentError, UnsupportedError, tensor_label
from .._base.overflow import warn_of_overflow
from .._base.progress import ProgressMeter
from .._base.settings import Settings
from .._io.slicing import narrow, slices_of


class Array:
    """A tensor on the CPU or on CUDA, for a `from_dlpack`. The memory lasts while any user does."""

    def __init__(self, array: _native.Array) -> None:
        self._array = array
        self.shape = array.shape
        self.dtype = array.dtype  # torch's name for it.
        self.device = array.device

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.dlpack_device()

    def __dlpack__(
        self,
        *,
        stream: Any = None,  # The load is over, so no stream has anything to wait for.
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self._array.dlpack_device()):
            raise BufferError(f"the array stays on {self.device}; copy it after from_dlpack")
        return self._array.export(max_version is not None and max_version[0] >= 1)

    def __repr__(self) -> str:
        return f"<tensorlift array of {self.dtype} {list(self.shape)} on {self.device}>"


class DlpackReader:
    def __init__(self, checkpoint: _native.Checkpoint, device: Any, settings: Settings) -> None:
        self._checkpoint, self._settings = checkpoint, settings
        self._device = _native.MapLocation(str(device)).resolve("")
        if self._device.partition(":")[0] not in ("cpu", "cuda"):
            raise ArgumentError(f'DLPack arrays are on "cpu" or "cuda:N", not on {device!r}')
        self._held = _native.open_device(self._device)  # Or each read would start the driver.

    def read(self, names: list[str], meter: ProgressMeter) -> list[Any]:
        return self._load(self._views(names), meter)

    def read_one(self, name: str) -> Any:
        return self.read([name], ProgressMeter())[0]

    def for_another_thread(self) -> Callable[[list[str], ProgressMeter], list[Any]]:
        return self.read

    def read_part(self, name: str, index: Any) -> Any:
        view, rest = narrow(self._views([name])[0], index)
        if rest is not None:
            raise UnsupportedError("a DLPack slice takes integers, forward slices, None and ...")
        return self._load([view], ProgressMeter())[0]

    def _views(self, names: list[str]) -> list[_native.Slice]:
        views = slices_of(self._checkpoint, names)
        if None in views:
            label = f"{self._checkpoint.name}: {tensor_label(names[views.index(None)])}"
            raise UnsupportedError(f"{label} is not a plain dense tensor, as DLPack needs")
        return [view for view in views if view is not None]

    def _load(self, views: list[_native.Slice], meter: ProgressMeter) -> list[Any]:
        settings, sliced = self._settings, self._checkpoint.slices(views)
        loaded = _native.load_arrays(
            sliced, self._device, settings.cast, settings.host_budget, settings.verify, meter
        )
        warn_of_overflow(sliced.name, loaded.overflowed, settings.cast)
        return [Array(array) for array in loaded.arrays]
