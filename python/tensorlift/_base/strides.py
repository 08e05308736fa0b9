"""Arithmetic on shapes and strides, in elements."""

from collections.abc import Sequence
from typing import NamedTuple


class Geometry(NamedTuple):
    """Where a tensor's elements lie, in the order of the arguments of `Tensor.set_`."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a view's first to its last, both included."""
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
