"""The uses of a lazy tensor that need only some of its rows."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .recipes import Lent, Loan, Step, Values, with_loans
from .tensors import is_wrapper

_aten = torch.ops.aten


class _FromRows(NamedTuple):
    rows: Loan
    rest: Values  # Its steps start from those rows.

    def loan(self) -> Loan:
        return self.rows

    def make(self, lent: Lent) -> torch.Tensor:
        return self.rest.view_of(lent[self.rows])


def by_rows(values: Values) -> Values | _FromRows:
    """A cheaper way to a view that starts by indexing the first axis, as `experts[3]` does."""
    source, steps = values
    # `as_strided` counts from the start of the whole.
    if not steps or any(step.operator is _aten.as_strided.default for step in steps):
        return values
    first, rest = steps[0], steps[1:]
    if first.operator is _aten.select.int and first.args[0] == 0:
        count, rest = 1, (Step(first.operator, (0, 0), {}), *rest)
        start = first.args[1]
    elif first.operator is _aten.slice.Tensor and len(first.args) == 3 and first.args[0] == 0:
        start, stop = first.args[1:]
        if start is None or stop is None or not 0 <= start < stop:
            return values
        count = min(stop, source.row_count()) - start
    else:
        return values
    rows = source.rows([range(start, start + count)]) if start >= 0 and count > 0 else None
    return values if rows is None else _FromRows(rows, Values(source, rest))


def look_up(values: Values, indices: Any, use: Callable[[torch.Tensor, torch.Tensor], Any]) -> Any:
    """`use(table, indices)`, which picks rows; or NotImplemented if the whole is as cheap."""
    if not _has_its_rows(values) or not _is_numbers(indices):
        return NotImplemented
    used, positions = indices.cpu().unique(return_inverse=True)
    return _with_rows(values, used.tolist(), lambda rows: use(rows, positions.to(indices.device)))


def multiply_by_groups(operator: Any, x: torch.Tensor, values: Values, ends: Any) -> Any:
    """A grouped product, in which each matrix takes the rows of `x` up to its end.

    A mixture of experts leaves most groups empty. NotImplemented if the whole is as cheap.
    """
    if not (_has_its_rows(values) and _is_numbers(ends)) or is_wrapper(x) or x.dim() != 2:
        return NotImplemented
    if values.source.twin.dim() != 3 or ends.shape != (values.source.row_count(),):
        return NotImplemented
    bounds = [0, *ends.cpu().tolist()]
    used = [at for at, (start, end) in enumerate(itertools.pairwise(bounds)) if start != end]
    kept = torch.tensor([bounds[at + 1] for at in used], dtype=ends.dtype, device="cpu")
    return _with_rows(values, used, lambda rows: operator(x, rows, kept.to(ends.device)))


def _is_numbers(indices: Any) -> bool:
    return type(indices) is torch.Tensor and indices.dtype in (torch.int32, torch.int64)


def _has_its_rows(values: Values) -> bool:
    """Whether its first axis is still its source's."""
    return values.source.row_count() > 0 and all(
        step.operator is _aten.transpose.int
        and all(axis % values.source.twin.dim() for axis in step.args)
        for step in values.steps
    )


def _with_rows(values: Values, numbers: Sequence[int], use: Callable[[torch.Tensor], Any]) -> Any:
    if not numbers or numbers[0] < 0:
        return NotImplemented
    groups = (list(run) for _, run in itertools.groupby(enumerate(numbers), lambda x: x[1] - x[0]))
    rows = values.source.rows([range(run[0][1], run[-1][1] + 1) for run in groups])
    if rows is None:
        return NotImplemented
    return with_loans([rows], lambda lent: use(values.view_of(lent[rows])))
