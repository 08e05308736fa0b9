"""The arguments that steer the engine, checked."""

import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from . import _native
from ._errors import ArgumentError

Keys: TypeAlias = str | Iterable[str] | Callable[[str], bool] | None

DTYPE_IDS = {name: number for number, (name, *_) in enumerate(_native.DTYPES)}
CAST_TARGETS = ("float64", "float32", "float16", "bfloat16")


@dataclasses.dataclass(frozen=True)
class Settings:
    host_budget: int
    verify: bool
    cast: int | None = None
    mmap: bool = False
    unshared: bool = False  # Each tensor gets memory of its own.
    # Given the Blocks and those bound for the CPU, loads some its own way, and returns the others.
    backing: Callable[[Any, list[int]], list[int]] | None = None
    witness: Callable[[Any, int], None] | None = None  # Is told a device, and the bytes it got.


def make_settings(host_budget: int | str | None, verify: bool, dtype: object = None) -> Settings:
    if host_budget is None:
        host_budget = _native.DEFAULT_HOST_BUDGET
    if not isinstance(host_budget, str):
        host_budget = str(operator.index(host_budget))
    size_bytes = _native.parse_size(host_budget)
    _native.check_host_budget(size_bytes)
    return Settings(size_bytes, bool(verify), None if dtype is None else _cast_id(dtype))


def _cast_id(dtype: object) -> int:
    if not isinstance(dtype, str | type) and not hasattr(dtype, "itemsize"):
        raise TypeError(f"dtype takes a dtype or its name, not {dtype!r}")
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in CAST_TARGETS:
        raise ArgumentError(f"cannot cast to {dtype!r}; dtype takes {', '.join(CAST_TARGETS)}")
    return DTYPE_IDS[name]


def selected_keys(checkpoint: _native.Checkpoint, keys: Keys) -> list[str] | None:
    """`keys` as a list of names."""
    if keys is None:
        return None
    if isinstance(keys, str):
        return [keys]
    if callable(keys):
        return [name for name, *_ in checkpoint.tensors() if keys(name)]
    return [str(key) for key in keys]


def plain_reader(checkpoint: _native.Checkpoint, settings: Settings) -> _native.PlainReader:
    return _native.PlainReader(checkpoint, settings.cast, settings.host_budget, settings.verify)
