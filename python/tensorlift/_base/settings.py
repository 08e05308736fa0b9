"""The arguments that steer the engine, checked."""

import dataclasses
import operator
from typing import SupportsIndex

from .. import _native


@dataclasses.dataclass(frozen=True)
class Settings:
    host_budget: int
    verify: bool
    cast: _native.DType | None = None
    unshared: bool = False  # Each tensor gets memory of its own.


def make_settings(host_budget: int | str | None, verify: bool, dtype: object = None) -> Settings:
    if host_budget is None:
        host_budget = _native.DEFAULT_HOST_BUDGET
    size_bytes = parse_budget("host_budget", host_budget)
    _native.check_host_budget(size_bytes)
    return Settings(size_bytes, bool(verify), None if dtype is None else _cast_target(dtype))


def parse_budget(name: str, given: int | str) -> int:
    if not isinstance(given, str | SupportsIndex):
        raise TypeError(f'{name} is a number of bytes, or text such as "6GiB", not {given!r}')
    return _native.parse_size(given if isinstance(given, str) else str(operator.index(given)))


def _cast_target(dtype: object) -> _native.DType:
    """Takes torch's dtypes, NumPy's, and their names."""
    if not isinstance(dtype, str | type) and not hasattr(dtype, "itemsize"):
        raise TypeError(f"dtype takes a dtype or its name, not {dtype!r}")
    return _native.cast_target(str(getattr(dtype, "__name__", dtype)).removeprefix("torch."))
