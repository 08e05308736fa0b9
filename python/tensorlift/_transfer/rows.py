"""The uses of a lazy tensor that need only some of its rows."""

import itertools
from typing import Any, NamedTuple

import torch

from .recipes import Lent, Loan, Step, Values, with_loans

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


def embed_by_rows(values: Values, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`embedding`, or NotImplemented if the whole table is as cheap."""
    indices = args[0]
    if values.steps or not values.source.row_count() or type(indices) is not torch.Tensor:
        return NotImplemented
    used, positions = indices.cpu().unique(return_inverse=True)
    numbers = used.tolist()
    if not numbers or numbers[0] < 0 or indices.is_floating_point():
        return NotImplemented  # torch has the errors for these.
    groups = (list(run) for _, run in itertools.groupby(enumerate(numbers), lambda x: x[1] - x[0]))
    rows = values.source.rows([range(run[0][1], run[-1][1] + 1) for run in groups])
    if rows is None:
        return NotImplemented
    # The other arguments concern only the gradient, which autograd has already seen to.
    positions = positions.to(indices.device)
    return with_loans([rows], lambda lent: _aten.embedding.default(lent[rows], positions))
