"""Works out which elements a strided view, or an index into one, spans."""

from collections.abc import Sequence
from typing import Any, NamedTuple


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a view's first to its last, both included."""
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))


class Rows(NamedTuple):
    window: tuple[int, int] | None  # The elements to skip, and to read. None for all.
    skipped: int  # Elements before the first of these rows.
    shape: tuple[int, ...]
    subscript: Any  # What to index these rows with.


def rows_for(shape: tuple[int, ...], strides: tuple[int, ...], index: Any) -> Rows:
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    everything = Rows(None, 0, shape, index)
    if not shape or 0 in shape:
        return everything
    subscript: tuple[Any, ...]
    if type(first) is int and -shape[0] <= first < shape[0]:
        start, count, subscript = first % shape[0], 1, (0, *rest)
    elif isinstance(first, slice) and (rows := range(shape[0])[first]) and rows.step > 0:
        start, count, subscript = (
            rows[0],
            rows[-1] - rows[0] + 1,
            (slice(None, None, rows.step), *rest),
        )
    else:
        return everything
    narrowed = (count, *shape[1:])
    return Rows(
        (start * strides[0], reach(narrowed, strides)), start * strides[0], narrowed, subscript
    )
