"""Reads named tensors into NumPy, for safe_open. Needs no torch."""

from collections.abc import Callable
from typing import Any

import numpy

from . import _native
from ._errors import UnsupportedError
from ._progress import Meter
from ._settings import Settings, plain_reader
from ._slicing import narrow, views_of

_DTYPES = frozenset(
    (
        *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
        *("float16", "float32", "float64", "complex64", "complex128", "bool"),
    )
)


class NumpyReader:
    def __init__(self, checkpoint: _native.Checkpoint, settings: Settings) -> None:
        self._checkpoint = checkpoint
        self._settings = settings
        self._plain = plain_reader(checkpoint, settings)
        self._cpu = _native.cpu_device()

    def read_one(self, name: str) -> Any:
        found = self._plain.find(name)
        if found is None or (dtype := _native.DTYPES[found[1]][0]) not in _DTYPES:
            return self._read_any(self._checkpoint, name, Meter())
        array = numpy.empty(found[2], dtype)
        self._plain.fill(found[0], self._cpu, array.ctypes.data)
        return array

    def read(self, names: list[str], meter: Meter) -> list[Any]:
        return [self._read_any(self._checkpoint, name, meter) for name in names]

    def for_another_thread(self) -> Callable[[list[str], Meter], list[Any]]:
        return self.read

    def read_part(self, name: str, index: Any) -> Any:
        (view,) = views_of(self._checkpoint, [name])
        if view is None:
            return self.read([name], Meter())[0][index]
        view, rest = narrow(view, index)
        part = self._read_any(self._checkpoint.slices([view]), name, Meter())
        return part if rest is None else part[rest].copy()

    def _read_any(self, checkpoint: _native.Checkpoint, name: str, meter: Meter) -> Any:
        subject = f"{checkpoint.name}: tensor {_native.quote(name)}"
        settings = self._settings
        request, (fields,) = _native.Request.arrays(checkpoint, [name])
        if fields is None:
            raise UnsupportedError(
                f"{subject} is not a plain dense tensor, so NumPy cannot hold it"
            )
        reference, saved, offset, shape, strides, _ = fields
        request.place(_native.MapLocation("cpu"), {}, False)
        ((_, number, size_bytes, *_),) = request.arrange(settings.cast, True, [(True, True)])
        dtype, width, *_ = _native.DTYPES[number]
        if dtype not in _DTYPES:
            remedy = '; pass dtype="float32" to cast it' if "float" in dtype else ""
            raise UnsupportedError(f"{subject} is {dtype}, which NumPy lacks{remedy}")

        flat = numpy.empty(-(-size_bytes // width), dtype)
        lane = (_native.cpu_device(), [0], [flat.ctypes.data])
        request.fill([lane], settings.host_budget, settings.verify, meter)
        start = request.reference(reference)[3] // _native.DTYPES[saved][1] + offset
        if 0 in shape:
            return numpy.empty(shape, dtype)
        steps = [stride * width for stride in strides]
        return numpy.ndarray(shape, dtype, flat, start * width, steps)
