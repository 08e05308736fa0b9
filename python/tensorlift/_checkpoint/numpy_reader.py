"""Reads named tensors into NumPy, for safe_open. Needs no torch."""

from collections.abc import Callable
from typing import Any

import numpy

from .. import _native
from .._base.errors import UnsupportedError, tensor_label
from .._base.overflow import warn_of_overflow
from .._base.progress import ProgressMeter
from .._base.settings import Settings
from .._io.slicing import narrow, slices_of

_DTYPES = frozenset(
    (
        *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
        *("float16", "float32", "float64", "complex64", "complex128", "bool"),
    )
)
_LACKED = [dtype for name, dtype in _native.dtypes().items() if name not in _DTYPES]


class NumpyReader:
    def __init__(self, checkpoint: _native.Checkpoint, settings: Settings) -> None:
        self._checkpoint = checkpoint
        self._settings = settings
        self._plain = _native.PlainReader(
            checkpoint, settings.cast, settings.host_budget, settings.verify
        )
        self._cpu = _native.cpu_device()

    def read_one(self, name: str) -> Any:
        found = self._plain.find(name)
        if found is None or (dtype := found.dtype.name) not in _DTYPES:
            return self._read_any(self._checkpoint, name, ProgressMeter())
        array = numpy.empty(found.shape, dtype)
        if self._plain.fill(found, self._cpu, array.ctypes.data):
            warn_of_overflow(self._checkpoint.name, [name], found.dtype)
        return array

    def read(self, names: list[str], meter: ProgressMeter) -> list[Any]:
        return [self._read_any(self._checkpoint, name, meter) for name in names]

    def for_another_thread(self) -> Callable[[list[str], ProgressMeter], list[Any]]:
        return self.read

    def read_part(self, name: str, index: Any) -> Any:
        (view,) = slices_of(self._checkpoint, [name])
        if view is None:
            return self.read([name], ProgressMeter())[0][index]
        view, rest = narrow(view, index)
        part = self._read_any(self._checkpoint.slices([view]), name, ProgressMeter())
        return part if rest is None else part[rest].copy()

    def _read_any(self, checkpoint: _native.Checkpoint, name: str, meter: ProgressMeter) -> Any:
        label = f"{checkpoint.name}: {tensor_label(name)}"
        settings = self._settings
        request = _native.Request.plain(checkpoint, [name])
        (tensor,) = request.plain_tensors()
        if tensor is None:
            raise UnsupportedError(f"{label} is not a plain dense tensor, so NumPy cannot hold it")
        request.place(_native.MapLocation("cpu"), {}, False)
        traits = _native.DeviceTraits(has_storage=False, holds_sparse=True, lacks=_LACKED)
        (spec,) = request.lay_out(settings.cast, True, [traits])
        dtype, width = spec.dtype.name, spec.dtype.size_bytes
        if dtype not in _DTYPES:
            remedy = '; pass dtype="float32" to cast it' if spec.dtype.is_cast_source else ""
            raise UnsupportedError(f"{label} is {dtype}, which NumPy lacks{remedy}")

        flat = numpy.empty(-(-spec.size_bytes // width), dtype)
        batch = _native.Batch([0], self._cpu, [flat.ctypes.data])
        request.fill([batch], settings.host_budget, settings.verify, meter)
        warn_of_overflow(checkpoint.name, request.take_overflowed(), spec.dtype)
        if 0 in tensor.shape:
            return numpy.empty(tensor.shape, dtype)
        start_bytes = request.reference(tensor.reference).start_bytes
        start = start_bytes // tensor.dtype.size_bytes + tensor.offset
        steps = [stride * width for stride in tensor.strides]
        return numpy.ndarray(tensor.shape, dtype, flat, start * width, steps)
