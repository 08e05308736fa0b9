"""Works out which elements of a file a subscript picks."""

import operator
from collections.abc import Sequence
from typing import Any

from .. import _native


def slices_of(checkpoint: _native.Checkpoint, names: list[str]) -> list[_native.Slice | None]:
    """The whole of each. None for a tensor whose values are not just its elements in the file."""
    tensors = _native.Request.plain(checkpoint, names).plain_tensors()
    return [
        None if tensor is None else _native.Slice(name, tensor.offset, tensor.shape, tensor.strides)
        for name, tensor in zip(names, tensors, strict=True)
    ]


def _is_basic(item: Any) -> bool:
    if isinstance(item, slice):
        return item.step is None or operator.index(item.step) > 0
    is_integer = hasattr(item, "__index__") and not isinstance(item, bool)
    return item is None or item is ... or (is_integer and not hasattr(item, "__len__"))


def narrow(view: _native.Slice, index: Any) -> tuple[_native.Slice, Any]:
    """The view to read, and the subscript that is still to be applied to it, or None.

    Lists, masks and backward steps are left to the framework. Only what precedes them narrows.
    """
    items = index if isinstance(index, tuple) else (index,)
    first = next((at for at, item in enumerate(items) if not _is_basic(item)), None)
    if first is None:
        return _apply(view, items), None
    leading: list[slice] = []
    for item, size in zip(items[:first], view.shape, strict=False):
        if item is None or item is ...:
            break
        if not isinstance(item, slice):  # The axis stays: it changes where a list's axes go.
            start = _position(item, size)
            item = slice(start, start + 1)
        leading.append(item)
    done = [slice(None) if isinstance(item, slice) else 0 for item in items[: len(leading)]]
    return _apply(view, leading), (*done, *items[len(leading) :])


def _position(item: Any, size: int) -> int:
    position = operator.index(item)
    if not -size <= position < size:
        raise IndexError(f"index {position} is out of bounds for an axis of size {size}")
    return position % size


def _apply(view: _native.Slice, items: Sequence[Any]) -> _native.Slice:
    spare = len(view.shape) - sum(item is not None and item is not ... for item in items)
    ellipses = sum(item is ... for item in items)
    if spare < 0 or ellipses > 1:
        raise IndexError(f"too many indices for a tensor of {len(view.shape)} dimensions")
    axes = iter(zip(view.shape, view.strides, strict=True))
    offset = view.offset
    kept: list[tuple[int, int]] = []
    for item in items:
        if item is None:
            kept.append((1, 1))
        elif item is ...:
            kept += [next(axes) for _ in range(spare)]
        elif isinstance(item, slice):
            size, stride = next(axes)
            picked = range(size)[item]
            offset += picked.start * stride
            kept.append((len(picked), stride * picked.step if len(picked) > 1 else stride))
        else:
            size, stride = next(axes)
            offset += _position(item, size) * stride
    kept += axes
    return _native.Slice(
        view.name, offset, tuple(n for n, _ in kept), tuple(step for _, step in kept)
    )
