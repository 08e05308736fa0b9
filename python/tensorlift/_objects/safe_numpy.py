"""NumPy scalars and plain arrays for safe mode.

NumPy's own unpickling trusts the sizes, offsets and flags in a dtype's state, so a file could make
it read pointers or stray memory. Here dtypes are made afresh from a checked type code.
"""

import re
from typing import Any


class UnsafeArrayError(Exception):
    """Its text completes "safe mode does not let a file ..."."""


class _ArrayClass:
    """Stands for numpy.ndarray, whose constructor would hand out raw memory."""


def _numpy() -> Any:
    import numpy  # Only files that hold its values need it.

    return numpy


def _text(value: Any) -> Any:
    return value.decode("latin1") if isinstance(value, bytes) else value


def _dtype(code: Any, *_flags: Any) -> Any:
    if not re.fullmatch(r"[biufcSUMm]\d{1,9}", _text(code)):
        raise UnsafeArrayError("hold NumPy arrays of objects or of records")
    return _numpy().dtype(_text(code))


def _plain(dtype: Any) -> Any:
    if not isinstance(dtype, _numpy().dtype) or dtype.hasobject:
        raise UnsafeArrayError("hold NumPy arrays of objects")
    return dtype


def _reconstruct(cls: Any, *_placeholders: Any) -> Any:
    array = _numpy().ndarray
    return array.__new__(array if cls is _ArrayClass else cls, (0,), "b")


def _scalar(dtype: Any, data: Any = b"") -> Any:
    if _plain(dtype).itemsize == 0:
        return dtype.type()
    raw = data.encode("latin1") if isinstance(data, str) else data
    (value,) = _numpy().frombuffer(raw, dtype)
    return value


def _frombuffer(data: Any, dtype: Any, shape: Any, order: str, axes: Any = None) -> Any:
    flat = _numpy().frombuffer(data, _plain(dtype))
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def with_state(target: Any, state: Any) -> Any:
    """A new dtype or array with that state. `target` is left alone: others may view it."""
    if not type(target).__module__.startswith("numpy"):
        raise UnsafeArrayError(f"set the state of a {type(target).__name__}")
    numpy = _numpy()
    if type(target) is numpy.ndarray:
        *_version, shape, dtype, is_fortran, data = state
        array = numpy.empty(0, "b")
        array.__setstate__((1, shape, _plain(dtype), is_fortran, data))
        return array
    if not isinstance(target, numpy.dtype) or any(part is not None for part in state[2:5]):
        raise UnsafeArrayError("hold NumPy arrays of records")
    dtype = _dtype(
        f"{target.kind}{target.itemsize // 4 if target.kind == 'U' else target.itemsize}"
    )
    if dtype.kind in "Mm":
        unit, count, *_ = state[8][1]
        if _text(unit) != "generic":
            dtype = numpy.dtype(f"{dtype.kind}8[{int(count)}{_text(unit)}]")
    return dtype.newbyteorder(">") if _text(state[1]) == ">" else dtype


# NumPy 1 spells its package "core", and NumPy 2 "_core".
FUNCTIONS: dict[str, Any] = {
    f"numpy.{package}.{name}": function
    for package in ("core", "_core")
    for name, function in (
        ("multiarray._reconstruct", _reconstruct),
        ("multiarray.scalar", _scalar),
        ("numeric._frombuffer", _frombuffer),
    )
}

# These give way to the real classes, if the caller has allowed them.
CLASSES: dict[str, Any] = {"numpy.dtype": _dtype, "numpy.ndarray": _ArrayClass}
